"""Pixels of any mode and depth, as the channels that were asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile

from ._picture import CHANNELS, check_size
from ._pillow import pillows_errors, values_of

_GREY = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass
class Colours:
    """Its results are contiguous (rows, columns, channels): uint8, or if ``deep`` maybe uint16."""

    mode: str
    background: Any
    deep: bool

    def __post_init__(self) -> None:
        colour = None if self.background is None else _checked_colour(self.background)
        self.background = None if self.mode == "RGBA" else colour

    def of_image(self, image: Image.Image, values: Array | None = None) -> Array:
        """``values`` are the picture's, where it has more bits than ``image`` holds."""
        if image.mode == "F" or image.mode.startswith("I"):
            values = values_of(image)  # Pillow's conversion would clip these at 255.
        if values is not None:
            if (clear := image.info.get("transparency")) is not None and values.itemsize == 2:
                is_seen = (np.atleast_3d(values) != clear).any(axis=2)
                values = np.dstack([values, is_seen.astype(np.uint16) * 65535])
            return self.of_array(values)
        with pillows_errors(image.format or "picture"):
            if self.background and image.has_transparency_data:
                front = image.convert("RGBA")
                image = Image.new("RGB", image.size, self.background)
                image.paste(front, mask=front)
            elif image.mode == "P" and "transparency" in image.info:
                image = image.convert("RGBA")  # Pillow warns of any other conversion.
            if image.mode != self.mode:
                image = image.convert(self.mode)
        return np.asarray(image).reshape(image.height, image.width, CHANNELS[self.mode])

    def of_array(self, array: Array) -> Array:
        if array.dtype.kind != "u" or array.itemsize > 2:
            raise BadFile(
                f"has pixels of {array.dtype}, whose range is unknown.\nGive uint8 from 0 to 255 "
                "or uint16 from 0 to 65,535, or to keep the values as they are, pass mode='P'."
            )
        if array.ndim == 2:
            array = array[:, :, None]
        if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
            raise BadFile(
                f"has the shape {array.shape}.\n"
                "Give (height, width), or (height, width, channels) with at most 4 channels."
            )
        check_size(*array.shape[:2])
        if array.itemsize == 2 and not self.deep:
            array = (array >> 8).astype(np.uint8)
        if array.shape[2] == CHANNELS[self.mode]:
            return np.ascontiguousarray(array, np.uint8 if array.itemsize == 1 else np.uint16)
        if array.itemsize == 2:
            return self._of_sixteen_bits(array)
        return self.of_image(Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array))

    def _of_sixteen_bits(self, array: Array) -> Array:
        """Pillow converts only bytes."""
        has_alpha = array.shape[2] in (2, 4)
        colours, alpha = (array[:, :, :-1], array[:, :, -1:]) if has_alpha else (array, 65535)
        if has_alpha and self.background:
            share = alpha / np.float32(65535)
            colours = np.rint(colours * share + np.float32(self.background) * 257 * (1 - share))
        if self.mode == "L" and colours.shape[2] == 3:
            colours = np.rint((colours * _GREY).sum(axis=2, keepdims=True))
        out = np.empty((*array.shape[:2], CHANNELS[self.mode]), np.uint16)
        out[:, :, :3], out[:, :, 3:] = colours, alpha
        return out


def _checked_colour(colour: Any) -> tuple[int, ...]:
    try:
        levels = np.array(ImageColor.getrgb(colour) if isinstance(colour, str) else colour)
        if levels.dtype.kind in "iu" and ((levels >= 0) & (levels <= 255)).all():
            return tuple(np.broadcast_to(levels, 3).tolist())
    except ValueError:
        pass
    raise ValueError(
        "background must be a colour's name, one or three integers from 0 to 255, or None to "
        f"drop the alpha channel, not {colour!r}."
    )
