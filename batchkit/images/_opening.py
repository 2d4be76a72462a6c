"""From a field's value to a picture. The content decides the format, never the file's name."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from batchkit._core._errors import name_type
from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, broken, bytes_of, file_of

from ._boxes import Box
from ._jpeg import Jpeg
from ._orientation import read_orientation, upright
from ._picture import CHANNELS, MOST_PIXELS, Picture, check_size

# The formats by their first bytes. WebP's follow a RIFF header.
_FORMATS = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"BM": "BMP",
}


class Pixels:
    """A picture as contiguous uint8 of (rows, columns, channels)."""

    def __init__(self, array: Array, orientation: int = 1) -> None:
        self._array = array
        self.orientation = orientation
        self.height, self.width = upright(array.shape[0], array.shape[1], orientation)

    def pixels(self, box: Box, target: tuple[int, int], spare: float) -> tuple[Array, Box]:
        return self._array, box


def open_picture(value: Any, mode: str) -> Picture:
    if isinstance(value, bytes):
        return _from_file(value, mode)
    if isinstance(value, np.ndarray) and not (value.ndim == 1 and value.dtype == np.uint8):
        return Pixels(_from_array(value, mode))
    if isinstance(value, (bytearray, memoryview, np.ndarray)):
        return _from_file(bytes(value), mode)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        file = file_of(value)
        return open_picture(None if file is None else bytes_of(file), mode)
    if isinstance(value, Image.Image):
        with _pillows_errors(value.format or "image"):  # It may not have been decoded yet.
            check_size(value.height, value.width)
            return _from_pillow(value, mode)
    if hasattr(value, "__array__"):
        return open_picture(np.asarray(value), mode)
    if isinstance(value, (str, os.PathLike)):
        raise BadFile(
            "is a text or a path, not a file's bytes.\nRead the files with bk.sources.Folder."
        )
    found = "None" if value is None else f"a {name_type(type(value))}"
    raise BadFile(f"is {found}, not a file's bytes, an array or a Pillow image.")


def _from_file(data: bytes, mode: str) -> Picture:
    kind = _format_of(data)
    # The header chooses the decoder, so that a file gives the same pixels in every run.
    if kind == "JPEG" and (jpeg := Jpeg(data, mode)).has_usual_subsampling:
        return jpeg
    with _pillows_errors(kind):
        image = Image.open(io.BytesIO(data), formats=[kind])
        check_size(image.height, image.width)
        if kind == "PNG":
            # Decoding alone checks no checksum. After this check, Pillow must open the file again.
            image.verify()
            image = Image.open(io.BytesIO(data), formats=[kind])
        return _from_pillow(image, mode)


def _format_of(data: bytes) -> str:
    for start, kind in _FORMATS.items():
        if data.startswith(start):
            return kind
    if data[8:12] == b"WEBP":
        return "WebP"
    found = f"it starts with {data[:16]!r}" if data else "it is empty"
    raise BadFile(
        f"is not a JPEG, PNG, WebP, GIF, BMP or TIFF file: {found}.\nConvert it or leave it out."
    )


@contextlib.contextmanager
def _pillows_errors(kind: str) -> Iterator[None]:
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadFile(
            f"has too many pixels, and the limit is {MOST_PIXELS:,}. Pillow says: {error}\n"
            "Shrink it, or cut it into tiles."
        ) from None
    except Image.UnidentifiedImageError:
        raise broken(kind, "its header cannot be read") from None
    except Exception as error:  # Pillow raises many types for damaged files.
        raise broken(kind, error) from error


def _from_pillow(image: Image.Image, mode: str) -> Pixels:
    # A PNG file's EXIF data may follow its pixels. Pillow itself sets a TIFF picture upright.
    image.load()
    return Pixels(_converted(image, mode), read_orientation(image.info.get("exif") or b""))


def _converted(image: Image.Image, mode: str) -> Array:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's conversion would clip these at 255.
        return _from_array(np.asarray(image), mode)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns of any other conversion.
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, CHANNELS[mode])


def _from_array(array: Array, mode: str) -> Array:
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise BadFile(
            f"has pixels of {array.dtype}, whose range is unknown.\n"
            "Give uint8 from 0 to 255, or uint16 from 0 to 65,535."
        )
    if array.ndim == 2:
        array = array[:, :, None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4:
        raise BadFile(
            f"has the shape {array.shape}.\n"
            "Give (height, width), or (height, width, channels) with at most 4 channels."
        )
    check_size(*array.shape[:2])
    if array.itemsize == 2:
        array = (array >> 8).astype(np.uint8)
    if array.shape[2] != CHANNELS[mode]:
        return _converted(Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array), mode)
    return np.ascontiguousarray(array)
