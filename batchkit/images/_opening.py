"""From a field's value to a picture or a mask."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, are_several, bytes_of, called, file_of, no_file
from batchkit.sources._undecoded import fetched

from ._boxes import Cut
from ._colours import Colours
from ._jpeg import Jpeg
from ._orientation import stored_view, upright
from ._picture import Picture
from ._pillow import decoded, deep_colours, stored_values

Fetch = Callable[[Any], bytes | str]  # The file of a value that stands for one.
# What undoes setting a picture upright, for the orientations from 2 to 8.
_TURNED_BACK = (
    "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE",
    "ROTATE_270",
)  # fmt: skip


class Pixels:
    """A picture that is decoded already."""

    def __init__(self, array: Array, orientation: int = 1) -> None:
        self._array = array
        self.orientation = orientation
        self.stored_size = array.shape[0], array.shape[1]

    def pixels(self, cuts: Iterable[Cut], spare: float) -> tuple[Array, int]:
        return self._array, 1


@dataclass
class Opener:
    """With ``exif``, files are set upright. With None, one that is turned is refused."""

    colours: Colours
    exif: bool | None

    def picture(self, value: Any, fetch: Fetch) -> Picture:
        content, colours = _content(value, fetch), self.colours
        if isinstance(content, np.ndarray):
            return Pixels(colours.of_array(content))
        # The header chooses the decoder, so that a file gives the same pixels in every run.
        if isinstance(content, bytes) and content.startswith(b"\xff\xd8\xff"):
            jpeg = Jpeg(content, colours.mode)
            if jpeg.has_usual_subsampling:
                jpeg.orientation = self._heeded(jpeg.orientation)
                return jpeg
        image, tagged, left = decoded(content)
        array = colours.of_image(image, deep_colours(image, content) if colours.deep else None)
        return Pixels(*self._oriented(array, tagged, left))

    def mask(self, value: Any, fetch: Fetch) -> Array:
        """The values of a file or an array as they are; those of a list, stacked."""
        if are_several(value):
            if not len(value) or isinstance(value[0], numbers.Number):
                return np.asarray(value)
            layers = [self.mask(layer, fetch) for layer in value]
            if len(shapes := {layer.shape for layer in layers}) > 1:
                raise BadFile(f"is a list whose entries differ in shape: {sorted(shapes)}.")
            return np.stack(layers)
        content = _content(value, fetch)
        if isinstance(content, np.ndarray):
            return content
        image, tagged, left = decoded(content)
        stored, turn = self._oriented(stored_values(image, content), tagged, left)
        if turn == 1:
            return stored
        out = np.empty((*upright(stored.shape[:2], turn), *stored.shape[2:]), stored.dtype)
        stored_view(out, False, turn)[...] = stored
        return out

    def as_stored(self, mode: str | None, value: Any, **_: Any) -> Any:
        """The Pillow image that a Hugging Face column of that mode gives, but not set upright."""
        if (file := file_of(value)) is None:
            return value
        try:
            is_address = isinstance(file, str) and "://" in file
            image, tagged, left = decoded(fetched(str(file)) if is_address else bytes_of(file))
            self._heeded(tagged)
        except BadFile as error:
            raise ValueError(f"the {called('picture', value)} {error}") from error.__cause__
        if left != tagged:
            image = image.transpose(Image.Transpose[_TURNED_BACK[tagged - 2]])
        elif isinstance(file, str):
            image.filename = file
        return image if mode in (None, image.mode) else image.convert(mode)

    def _oriented(self, array: Array, tagged: int, left: int) -> tuple[Array, int]:
        """``array`` and the orientation to apply to it, given what ``decoded`` said of it."""
        if self._heeded(tagged) == tagged:
            return array, left
        return (array if left == tagged else stored_view(array, False, tagged).copy()), 1

    def _heeded(self, orientation: int) -> int:
        if orientation != 1 and self.exif is None:
            raise BadFile(
                f"is stored turned or mirrored (its EXIF orientation is {orientation}), so its "
                "masks or boxes may have been drawn either way.\nPass exif=True if they were drawn "
                "on it as viewers show it, or exif=False if on its pixels as they are stored."
            )
        return orientation if self.exif else 1


def _content(value: Any, fetch: Fetch) -> bytes | Image.Image | Array:
    if isinstance(value, (bytes, Image.Image)):
        return value
    if isinstance(value, np.ndarray) and not (value.ndim == 1 and value.dtype == np.uint8):
        return value
    if file_of(value) is not None:
        return bytes_of(fetch(value))
    if hasattr(value, "__array__"):
        return _content(np.asarray(value), fetch)
    is_null = isinstance(value, dict) and value == {"bytes": None, "path": None}
    raise no_file(None if is_null else value, "a file's bytes, a path, an array or a Pillow image")
