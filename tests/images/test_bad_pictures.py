import re
import struct

import numpy as np
import pytest

import batchkit as bk
from tests.images.pictures import decoded, loader, photo, png, saved, small
from tests.support import run_python

pytestmark = pytest.mark.main_env


def refused(value, *arguments, **options):
    with pytest.raises(bk.SampleError) as caught:
        decoded(value, *arguments, **options)
    return str(caught.value)


def with_frame(offset, replacement):
    """A JPEG file with other bytes in the description of its frame."""
    data = bytearray(saved(small()))
    at = data.index(b"\xff\xc0") + 4 + offset
    data[at : at + len(replacement)] = replacement
    return bytes(data)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    "kind",
    [
        "JPEG",
        "progressive",
        "thumbnail",
        "inks",
        "PNG",
        "WEBP",
        "BMP",
        "PPM",
        "GIF",
        "TIFF",
        "JPEG2000",
    ],
)
def test_a_cut_file_is_refused_even_if_the_crop_lies_before_the_cut(kind, monkeypatch):
    options = {
        "progressive": {"progressive": True},
        "thumbnail": {"exif": b"Exif\0\0" + saved(photo(size=(16, 16)))},
        "inks": {"subsampling": 2},
    }
    image = small().convert("CMYK" if kind == "inks" else "RGB")
    data = saved(image, "JPEG", **options[kind]) if kind in options else saved(image, kind)
    # Some libraries set this for the whole program.
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    decoded(data)
    for length in [*range(13, len(data) - 20, len(data) // 15), len(data) - 20]:
        assert "cut or broken" in refused(data[:length], 8, crop=0.1)


def test_a_cut_file_that_pillow_has_only_opened_is_named(tmp_path):
    from PIL import Image

    (tmp_path / "cat.jpg").write_bytes(saved(small())[:999])
    with Image.open(tmp_path / "cat.jpg") as image:
        assert "cat.jpg' in field 'image' is a cut or broken JPEG" in refused(image)


def test_a_file_with_a_hole_or_a_wrong_checksum_is_refused():
    data = saved(small())
    assert "premature end" in refused(data[:1500] + data[-200:])
    data = bytearray(saved(small(), "PNG"))
    data[-30] ^= 1
    assert "broken PNG" in refused(data)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><p>Not found", "starts with b'<!DOCTYPE html><'"),
        (None, "is None"),
        ({"bytes": None, "path": None}, "is None"),
        ({"bytes": None, "path": "zip://a.jpg::b.zip"}, "not a local file"),
        ({"bytes": None, "path": "no/such.jpg"}, "no/such.jpg"),
        ("cat.jpg", "'cat.jpg' in field 'image' cannot be opened"),
        ([[1, 2]], "entry 0 of field 'image' is a list"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n", "no picture"),
        (np.zeros((4, 4, 3), np.float32), "pixels of float32"),
        (np.zeros((3, 8, 8), np.uint8), "shape (3, 8, 8)"),
        (np.zeros((0, 8, 3), np.uint8), "empty"),
    ],
)
def test_what_is_no_picture_is_named_for_what_it_is(value, words):
    assert words in refused(value)


def test_a_jpeg_file_of_twelve_bits_is_not_called_broken():
    assert "12 bits" in refused(with_frame(0, b"\x0c"))


def test_a_progressive_file_of_endless_scans_is_refused():
    data = saved(small(), progressive=True)
    last = data[data.rindex(b"\xff\xda") : -2]
    assert "the limit is 500" in refused(data[:-2] + last * 500 + data[-2:])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    for data in (with_frame(1, struct.pack(">HH", side, side)), png(side, side, 8, 2, [])):
        assert "limit is 120,000,000" in refused(data, 8, crop="center")


def test_a_thin_picture_is_not_enlarged_beyond_the_limit():
    assert "would become 13440000 pixels wide" in refused(np.zeros((1, 60_000), np.uint8), 224)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("key", ["path", "__key__", "hugging face"])
def test_a_broken_picture_is_a_bad_row_that_names_its_file(key, num_workers):
    def rows(files):
        if key == "hugging face":
            return [{"x": {"bytes": data, "path": f"é/{n}.jpg"}} for n, data in enumerate(files)]
        return [{"x": data, key: f"é/{n}.jpg"} for n, data in enumerate(files)]

    good = [saved(small().rotate(40 * n)) for n in range(8)]
    bad = rows([*good[:5], good[5][:999], *good[6:]])
    decode = bk.images.Decode("x", 16, crop="random", flip=True)
    with pytest.raises(bk.SampleError, match=r"row 5 .*'é/5.jpg' in field 'x' is a cut") as caught:
        list(loader(bad, decode, num_workers=num_workers))
    assert caught.value.index == 5

    (whole,) = loader(rows(good), decode, 8, seed=1)
    (rest,) = loader(bad, decode, 8, seed=1, max_errors=1, num_workers=num_workers)
    assert rest.indices.tolist() == [0, 1, 2, 3, 4, 6, 7]
    assert np.array_equal(rest["x"], whole["x"][rest.indices])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"crop": "center"}, "needs a size"),
        ({"field": ["left", "right"]}, "one Decode for each field"),
        ({"size": 0}, "size must be at least 1"),
        ({"size": 22.4}, "size must be an integer"),
        ({"size": (1, 2, 3)}, "(height, width)"),
        ({"size": 10**5}, "beyond the limit"),
        *(({"size": 8, "crop": crop}, "crop must be") for crop in ("centre", 224, 0, True, (8, 8))),
        *(({"scale": scale}, "scale must be") for scale in (0.5, (1, 0.5), (0, 1), (0.5, 2))),
        ({"ratio": (1, float("nan"))}, "ratio must be"),
        ({"flip": 0.3}, "flip must be"),
        ({"mode": "BGR"}, "mode must be"),
        ({"mean": (124, 116, 104)}, "by 255"),
        ({"mean": (0.5, 0.5, 0.5), "mode": "L"}, "1 channels"),
        ({"std": 0}, "above 0"),
        ({"mode": "P", "mean": 0.5}, "keeps the values"),
        ({"interpolation": "nearest"}, "interpolation must be"),
        ({"views": 0}, "views must be at least 1"),
        ({"exif": "stored"}, "exif must be"),
        *(({"background": colour}, "background must be") for colour in ("whit", 0.5, (1, 2), 256)),
        ({"masks": "image"}, "mode='P'"),
        ({"masks": True}, "masks must be"),
        ({"boxes": ["a", "b"]}, "boxes must be"),
        ({"per_box": "labels"}, "per_box needs boxes"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        bk.images.Decode(**{"field": "image", **options})


def test_a_missing_field_is_named():
    with pytest.raises(bk.SampleError, match=r"no field 'jpg', only \['png'\]"):
        list(loader([{"png": b""}], bk.images.Decode("jpg", (8, 8))))


def test_without_the_extra_the_error_says_what_to_install():
    program = """
import sys
sys.modules["simplejpeg"] = None
import batchkit as bk
try:
    bk.images.Decode("image")
except bk.BatchkitError as error:
    print(error)
"""
    assert "pip install simplejpeg pillow" in run_python(program).stdout
