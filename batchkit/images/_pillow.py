"""Files as Pillow reads them. The content decides the format, never the file's name."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from batchkit._core._tensors import Array
from batchkit._media._file import BadFile, broken

from ._picture import MOST_PIXELS, check_size

# EPS and WMF are programs that something else must run, and IPTC may hold one. Of the others,
# Pillow reads only the header.
_LEFT_OUT = {"EPS", "WMF", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG"}
_PNG = b"\x89PNG\r\n\x1a\n"
_NOTES = b"iCCP zTXt iTXt tEXt"
_SIXTEEN_BITS = re.compile(r"(\w+);16([BLN])")

Image.preinit()  # The common formats are then tried first.
Image.init()


class _File(io.BytesIO):
    """Raises at its end where Pillow would go on, since some libraries tell it to for everyone."""

    is_strict = False

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        # Pillow 13.1 asks for no more than is left, and so for nothing at the end.
        if self.is_strict and not data and (size or self.tell() >= len(self.getbuffer())):
            raise OSError("its end is missing")
        return data


def _opened(data: bytes) -> Any:
    """A file that has been opened, and not decoded."""
    is_png = data.startswith(_PNG)
    formats = ["PNG"] if is_png else [kind for kind in Image.ID if kind not in _LEFT_OUT]
    with pillows_errors("PNG" if is_png else "picture"):
        try:
            image = Image.open(_File(data), formats=formats)
        except Image.UnidentifiedImageError:
            found = f"it starts with {data[:16]!r}" if data else "it is empty"
            raise BadFile(
                f"is cut or broken, or no picture that Pillow decodes: {found}.\n"
                "Convert it or leave it out."
            ) from None
        check_size(image.height, image.width)
        if image.format == "JPEG2000" and b"\xff\xd9" not in data:
            raise broken("JPEG2000", "its end is missing")
        if is_png:
            # Decoding alone checks no checksum. After this check, Pillow must open the file again.
            image.verify()
            image = Image.open(_File(data), formats=formats)
    return image


def decoded(file: bytes | Image.Image) -> tuple[Image.Image, int, int]:
    """The loaded picture, its file's orientation, and the one that its pixels still have.

    The two differ for TIFF, which Pillow sets upright as it loads.
    """
    # Pillow refuses a PNG file whose colour profile or texts are large. The texts go last, since
    # one of them may hold the orientation.
    for chunks in (b"iCCP", _NOTES):
        try:
            return _decoded(file)
        except BadFile as error:
            if not (isinstance(file, bytes) and "MAX_TEXT" in str(error)):
                raise
            file = _without(file, chunks)
    return _decoded(file)


def _decoded(file: bytes | Image.Image) -> tuple[Image.Image, int, int]:
    image = _opened(file) if isinstance(file, bytes) else file
    with pillows_errors(image.format or "picture"):
        check_size(image.height, image.width)
        before = orientation_of(image) if image.format == "TIFF" else None
        if ImageFile.LOAD_TRUNCATED_IMAGES and isinstance(fp := getattr(image, "fp", None), _File):
            fp.is_strict = image.format != "JPEG2000"  # It reads past the end of a whole file.
        image.load()
    # A PNG file's tags may follow its pixels. Asking for none would slow down small files.
    after = orientation_of(image) if image.info or image is file else 1
    return image, before or after, after


def orientation_of(image: Image.Image) -> int:
    """Viewers show a picture as stored if its tags are damaged, where Pillow would raise."""
    with contextlib.suppress(Exception):
        if (value := image.getexif().get(ExifTags.Base.Orientation)) in range(1, 9):
            return int(value)
    return 1


def values_of(image: Image.Image) -> Array:
    """The numbers that a loaded picture holds, in this machine's byte order."""
    if image.mode == "1":  # Pillow's own array holds 255 for true.
        return np.asarray(image.convert("L")).astype(bool)
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return values.astype(np.uint16, copy=False)
    return values


def stored_values(image: Image.Image, file: bytes | Image.Image) -> Array:
    """As ``values_of``, without what Pillow does to the numbers in order to show them."""
    if (deep := deep_colours(image, file)) is not None:
        return deep
    values = values_of(image)
    if image.format != "PPM" or values.dtype.kind != "u" or not isinstance(file, bytes):
        return values
    decoder, *_, arguments = _opened(file).tile[0]
    if decoder == "raw":
        return values
    most, stretched = arguments[-1], np.iinfo(values.dtype).max
    if most > stretched:
        raise BadFile("is a PPM file of 16 bits, and Pillow reads only 8.\nSave it as a PNG file.")
    exact: Array = np.rint(values * (most / stretched)).astype(values.dtype)
    return exact


def deep_colours(image: Image.Image, file: bytes | Image.Image) -> Array | None:
    """All 16 bits of a PNG or TIFF file in colour, of which ``image`` has only the upper 8.

    Pillow gives the lower ones if it is told that the file has the other byte order.
    """
    if not (isinstance(file, bytes) and image.format in ("PNG", "TIFF") and "RGB" in image.mode):
        return None
    again = _opened(_without(file, _NOTES) if image.format == "PNG" else file)
    tiles = []
    for tile in again.tile:
        layout, *more = (tile[3],) if isinstance(tile[3], str) else tile[3]
        if not (found := _SIXTEEN_BITS.fullmatch(layout)):
            return None
        if found[1] == "RGBa" or getattr(again, "tag_v2", {}).get(284) == 2:
            raise BadFile(
                "has 16 bits in separate planes or multiplied by alpha, and Pillow reads only 8.\n"
                "Save it as a PNG file."
            )
        is_big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
        # Pillow has no other order for grey with alpha, so all four bytes are read.
        layout = "RGBA" if found[1] == "LA" else f"{found[1]};16{'L' if is_big else 'B'}"
        tiles.append(getattr(tile, "_make", tuple)([*tile[:3], (layout, *more)]))
    again.tile = tiles
    with pillows_errors(again.format):
        lower = np.asarray(again)
    lower = lower[:, :, [1, 1, 1, 3]] if layout == "RGBA" else lower
    both: Array = np.asarray(image).astype(np.uint16) << 8 | lower
    return both


def _without(png: bytes, names: bytes) -> bytes:
    """A PNG file less the chunks of these names."""
    kept, at = [_PNG], len(_PNG)
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] not in names.split():
            kept.append(png[at:end])
        at = end
    return b"".join(kept)


@contextlib.contextmanager
def pillows_errors(kind: str) -> Iterator[None]:
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadFile(
            f"has too many pixels, and the limit is {MOST_PIXELS:,}. Pillow says: {error}\n"
            "Shrink it, or cut it into tiles."
        ) from None
    except Exception as error:  # Pillow raises many types for damaged files.
        raise broken(kind, error) from error
