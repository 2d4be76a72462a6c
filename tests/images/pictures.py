"""Pictures for the tests, made from the photographs that scikit-image ships."""

import functools
import importlib.util
import io
import struct
import zlib
from pathlib import Path

import numpy as np

import batchkit as bk


@functools.cache
def photo(name="coffee.png", size=None):
    from PIL import Image, ImageOps

    folder = Path(importlib.util.find_spec("skimage").origin).parent / "data"
    image = Image.open(folder / name).convert("RGB")
    return ImageOps.fit(image, size, Image.LANCZOS) if size else image


def small():
    return photo(size=(120, 88))


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(data, mode="RGB"):
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def exif(orientation, order="<"):
    from PIL import Image

    tags = Image.Exif()
    tags.endian = order
    tags[0x10F], tags[0x112] = "A maker", orientation
    return tags.tobytes()


def png(width, height, bits, colour, rows):
    """A PNG file put together by hand, since Pillow writes no colour of 16 bits."""

    def chunk(name, body):
        checksum = zlib.crc32(name + body)
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", checksum)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def loader(rows, transform, batch_size=4, **options):
    return bk.Loader(rows, batch_size, transform=transform, **{"backend": "numpy", **options})


def decoded(value, *arguments, seed=0, **options):
    decode = bk.images.Decode("image", *arguments, **options)
    (batch,) = loader([{"image": value}], decode, seed=seed)
    return batch["image"][0]


def distance(ours, theirs):
    """The mean difference of two pictures, in levels of 255."""
    theirs = np.atleast_3d(np.asarray(theirs))
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(float) - theirs).mean()
