import io
import math

import numpy as np
import pytest

from tests.images.pictures import decoded, distance, exif, opened, photo, png, saved, small

pytestmark = pytest.mark.main_env


def with_alpha(mode="RGBA"):
    from PIL import Image

    image = small().convert(mode)
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def on_white(data):
    from PIL import Image

    front = opened(data, "RGBA")
    return Image.alpha_composite(Image.new("RGBA", front.size, "white"), front).convert("RGB")


def with_black_ink():
    from PIL import Image

    black = Image.linear_gradient("L").resize(small().size)
    return Image.merge("CMYK", [*small().convert("CMYK").split()[:3], black])


def sampled(factors):
    """A JPEG file of 15 by 11 plain blocks, with sampling factors that Pillow does not write.

    Each Huffman table has one code, the bit 0. That of the DC table says that four bits of a
    difference follow, and that of the AC table ends the block.
    """
    across, down = divmod(factors, 16)
    rng = np.random.default_rng(0)
    blocks = math.ceil(15 / across) * math.ceil(11 / down) * (across * down + 2)
    bits = np.pad(rng.integers(2, size=(blocks, 4)), [(0, 0), (1, 1)])
    segments = {
        0xDB: bytes([0, *[1] * 64]),
        0xC4: bytes([0, 1, *[0] * 15, 4, 0x10, 1, *[0] * 15, 0]),
        0xC0: bytes([8, 0, 88, 0, 120, 3, 1, factors, 0, 2, 0x11, 0, 3, 0x11, 0]),
        0xDA: bytes([3, 1, 0, 2, 0, 3, 0, 0, 63, 0]),
    }
    header = b"".join(
        bytes([255, mark, 0, len(body) + 2]) + body for mark, body in segments.items()
    )
    return b"\xff\xd8" + header + np.packbits(bits).tobytes() + b"\xff\xd9"


XMP = '<rdf:Description tiff:Orientation="6"/>'
FILES = {
    "baseline": lambda: saved(small()),
    "4:4:4": lambda: saved(small(), subsampling=0),
    "4:2:2": lambda: saved(small(), subsampling=1),
    "progressive": lambda: saved(small(), progressive=True),
    "restart markers": lambda: saved(small(), restart_marker_blocks=3),
    "grey JPEG": lambda: saved(small().convert("L")),
    "RGB JPEG": lambda: saved(small(), keep_rgb=True),
    "CMYK": lambda: saved(with_black_ink()),
    "CMYK with only one ink at full size": lambda: saved(with_black_ink(), subsampling=2),
    "4:1:0": lambda: sampled(0x42),
    "4:1:1": lambda: sampled(0x41),
    "4:4:0": lambda: sampled(0x12),
    "a third of the colour's width": lambda: sampled(0x31),
    "two pictures": lambda: saved(small(), "MPO", save_all=True, append_images=[photo()]),
    "a trailer": lambda: saved(small()) + b"a video, as phones add one",
    "junk before the end": lambda: saved(small())[:-2] + bytes(20) + b"\xff\xd9",
    "junk in the header": lambda: saved(small()).replace(b"\xff\xdb", b"junk\xff\xff\xdb", 1),
    "an unknown JFIF": lambda: saved(small()).replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "a wrong scan header": lambda: saved(small()).replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1),
    "a thumbnail": lambda: saved(small(), exif=exif(1) + saved(photo(size=(16, 16)))),
    "PNG": lambda: saved(small(), "PNG"),
    "grey PNG": lambda: saved(small().convert("L"), "PNG"),
    "one bit": lambda: saved(small().convert("1"), "PNG"),
    "palette": lambda: saved(small().quantize(16), "PNG", bits=4),
    "palette with alpha": lambda: saved(with_alpha().quantize(), "PNG"),
    "alpha": lambda: saved(with_alpha(), "PNG"),
    "grey with alpha": lambda: saved(with_alpha("LA"), "PNG"),
    "WebP": lambda: saved(small(), "WEBP"),
    "lossless WebP": lambda: saved(with_alpha(), "WEBP", lossless=True, method=0),
    "GIF": lambda: saved(small(), "GIF", save_all=True, append_images=[small().rotate(90)]),
    "BMP": lambda: saved(small(), "BMP"),
    "TIFF": lambda: saved(small(), "TIFF", compression="tiff_lzw"),
    "BigTIFF": lambda: saved(small(), "TIFF", big_tiff=True),
    "a clear colour": lambda: saved(small(), "PNG", transparency=small().getpixel((50, 40))),
    **{kind: lambda kind=kind: saved(small(), kind) for kind in ("PPM", "TGA", "JPEG2000")},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_pixels_that_pillow_shows(kind, mode):
    data = FILES[kind]()
    right = opened(data, "RGBA") if mode == "RGBA" else on_white(data).convert(mode)
    # A grey JPEG picture is the stored brightness, which Pillow computes again from the colours.
    assert distance(decoded(data, mode=mode), right) <= (0.6 if mode == "L" else 0)


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_right_crop(kind):
    """The crop ends above the last row, where the decoder of JPEG files stops early."""
    data = FILES[kind]()
    right = on_white(data)
    assert distance(decoded(data, 22, crop=0.25), right.crop((49, 33, 71, 55))) <= 0.6


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bits_are_scaled_and_not_clipped(colour, channels):
    deep = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels)).astype(">u2")
    right = np.broadcast_to(deep[:, :, : 3 if channels > 2 else 1] >> 8, (5, 7, 3))
    assert distance(decoded(png(7, 5, 16, colour, deep), background=None), right) == 0
    assert distance(decoded(deep, background=None), right) == 0


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_a_float_result_keeps_sixteen_bits(colour, channels):
    import tifffile

    deep = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels)).astype(">u2")
    colours = np.broadcast_to(deep[:, :, : 3 if channels > 2 else 1], (5, 7, 3))
    alpha = np.full((5, 7, 1), 65535) if channels % 2 else deep[:, :, -1:]
    blended = colours * (alpha / 65535) + (65535 - alpha)
    grey = blended @ [[0.299], [0.587], [0.114]]
    values = [deep, png(7, 5, 16, colour, deep)]
    for options in [{}, {"byteorder": "<"}, {"compression": "zlib"}] * (channels == 3):
        tifffile.imwrite(file := io.BytesIO(), deep, photometric="rgb", **options)
        values.append(file.getvalue())
    for value in values:
        for mode, right in ("RGB", blended), ("RGBA", np.dstack([colours, alpha])), ("L", grey):
            assert np.abs(decoded(value, mode=mode, mean=0) * 65535 - right).max() < 1.1


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_sixteen_bits_are_resized_as_pillow_resizes_floats(interpolation):
    from PIL import Image

    deep = np.random.default_rng(0).integers(20_000, 24_096, (30, 40)).astype(np.uint16)
    right = Image.fromarray(deep.astype("f4")).resize(
        (17, 41), Image.Resampling[interpolation.upper()]
    )
    ours = decoded(deep, (41, 17), mode="L", std=1, interpolation=interpolation)
    assert np.abs(ours[:, :, 0] * 65535 - np.asarray(right)).max() < 2


@pytest.mark.parametrize(
    ("background", "right"),
    [("white", [255] * 3), ("#102030", [16, 32, 48]), ((1, 2, 3), [1, 2, 3]), (None, [9] * 3)],
)
def test_transparency_is_blended_on_the_background(background, right):
    glyph = np.uint8([[[9, 9, 9, 0], [9, 9, 9, 255]]])
    for value in (glyph, png(2, 1, 8, 6, glyph)):
        assert decoded(value, background=background).tolist() == [[right, [9, 9, 9]]]


def test_a_png_file_may_have_a_large_colour_profile_and_large_texts():
    from PIL import PngImagePlugin

    turn, long = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    turn.add_itxt("XML:com.adobe.xmp", XMP)
    long.add_text("history", "a" * 1_200_000, zip=True)
    for texts, right in (turn, np.rot90(small(), -1)), (long, small()):
        data = saved(small(), "PNG", icc_profile=bytes(1_200_000), pnginfo=texts)
        assert distance(decoded(data), right) == 0
        assert distance(decoded(data, mean=0) * 255, right) < 1e-3


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_an_orientation_may_be_given_in_xmp(kind):
    data = saved(small(), kind, xmp=XMP.encode())
    assert distance(decoded(data), opened(data)) == 0 and opened(data).size == (88, 120)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "order"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", "<"), ("WEBP", "<"), ("TIFF", "<")]
)
def test_a_turned_picture_gets_the_crops_of_the_upright_one(kind, order, orientation):
    from PIL import Image

    options = {"subsampling": 0} if kind == "JPEG" else {}
    data = saved(small(), kind, exif=exif(orientation, order), **options)
    upright = np.asarray(opened(data))
    for value in (data, opened(data), Image.open(io.BytesIO(data))):
        assert distance(decoded(value), upright) == 0
    for seed in range(3):
        options = {"crop": "random", "flip": True, "channels_first": True, "seed": seed}
        assert (
            distance(decoded(data, (70, 50), **options), decoded(upright, (70, 50), **options)) < 1
        )


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tags", [b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM", "nine"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_with_damaged_exif_data_is_taken_as_stored(kind, tags):
    data = saved(small(), kind, exif=exif(9) if tags == "nine" else tags)
    assert distance(decoded(data), opened(saved(small(), kind))) == 0


def test_a_picture_may_be_given_in_any_of_its_forms(tmp_path):
    data = saved(small())
    (path := tmp_path / "a.png").write_bytes(data)
    pixels = np.array(opened(data))
    files = [bytearray(data), memoryview(data), np.frombuffer(data, np.uint8), path, str(path)]
    arrays = [pixels, np.asfortranarray(pixels), opened(data)]
    for value in [*files, {"bytes": data, "path": None}, *arrays]:
        assert distance(decoded(value), pixels) == 0
    assert distance(decoded(pixels[:, :, 0]), pixels[:, :, [0, 0, 0]]) == 0
    assert distance(decoded(pixels, mode="L"), opened(data, "L")) == 0


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (7, 5), (9, 17), (130, 3)])
def test_tiny_and_thin_jpeg_pictures_come_out_right(shape):
    from PIL import Image

    data = saved(Image.new("RGB", shape, (200, 100, 50)))
    for size, crop in [(8, "center"), (1, "center"), (2, "random"), ((1, 1), None), (2, 0.01)]:
        assert np.abs(decoded(data, size, crop=crop) - np.array([200, 100, 50])).max() <= 2
