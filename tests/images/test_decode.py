import collections

import numpy as np
import pytest

import batchkit as bk
from tests.images.pictures import decoded, distance, loader, opened, photo, saved, small

pytestmark = pytest.mark.main_env


@pytest.mark.parametrize("name", ["motorcycle_left.png", "grass.png", "gravel.png"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_centre_crop_is_within_three_levels_of_pillows_at_every_scale(name, interpolation):
    from PIL import Image, ImageOps

    data = saved(photo(name), quality=92)
    image = opened(data)
    shorter = min(image.size)
    # The worst cases are those just past a change of the scale at which the file is decoded.
    for shrink in (0.7, 1.01, 2, 2.3, 2.67, 4, 5.34, 8, 10.67, 16, 20):
        side = int(shorter / shrink)
        right = ImageOps.fit(image, (side, side), Image.Resampling[interpolation.upper()])
        assert distance(decoded(data, side, crop="center", interpolation=interpolation), right) < 3


@pytest.mark.parametrize(
    ("size", "crop", "shape", "box"),
    [
        (44, None, (44, 60), (0, 0, 120, 88)),
        ((30, 20), None, (30, 20), (0, 0, 120, 88)),
        (40, "center", (40, 40), (16, 0, 104, 88)),
        ((10, 40), "center", (10, 40), (0, 29, 120, 59)),
        (40, 0.875, (40, 40), (21.5, 5.5, 98.5, 82.5)),
        (200, 1, (200, 200), (16, 0, 104, 88)),
    ],
)
def test_size_and_crop_choose_the_box_and_the_shape(size, crop, shape, box):
    from PIL import Image

    right = small().resize(shape[::-1], Image.BILINEAR, box)
    ours = decoded(np.asarray(small()), size, crop=crop)
    assert ours.dtype == np.uint8 and ours.shape == (*shape, 3)
    assert np.abs(ours.astype(int) - right).max() <= 1


@pytest.mark.parametrize("shape", [(30, 41), (88, 120), (150, 100)])
def test_bicubic_resizing_is_pillows(shape):
    from PIL import Image

    right = small().resize(shape[::-1], Image.BICUBIC)
    assert distance(decoded(small(), shape, interpolation="bicubic"), right) < 0.3


def test_a_centre_crop_that_needs_no_resizing_is_not_blurred():
    pixels = np.asarray(small())[:, :119]
    assert np.array_equal(decoded(pixels, 88, crop="center"), pixels[:, 15:103])


def test_stopping_below_the_crop_changes_no_pixel(monkeypatch):
    files = [saved(photo(), progressive=n % 2, restart_marker_rows=n % 3) for n in range(6)]
    rows = [{"x": data} for data in files * 3]
    transforms = [bk.images.Decode("x", side, crop="random") for side in (9, 40, 100, 300)]
    early = [next(iter(loader(rows, decode, 18, seed=0)))["x"] for decode in transforms]
    monkeypatch.setattr("batchkit.images._jpeg._ROWS_AT_ONCE", 2**16)
    for decode, ours in zip(transforms, early):
        assert np.array_equal(ours, next(iter(loader(rows, decode, 18, seed=0)))["x"])


@pytest.mark.parametrize("channels_first", [False, True])
def test_mean_and_std_give_floats_from_the_same_pixels(channels_first):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    options = {"crop": "random", "flip": True, "seed": 3}
    right = (decoded(saved(small()), (21, 35), **options) / 255 - mean) / std
    options |= {"mean": mean, "std": std, "channels_first": channels_first}
    ours = decoded(saved(small()), (21, 35), **options)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(
        ours.transpose(1, 2, 0) if channels_first else ours, right, atol=1e-6
    )


def ramps(height, width):
    """A picture whose red is its row and whose green is its column."""
    rows, columns = np.indices((height, width), np.uint8)
    return np.stack([rows, columns, rows], axis=-1)


def boxes(picture, count, **options):
    decode = bk.images.Decode("x", (96, 96), crop="random", **options)
    (batch,) = loader([{"x": picture}] * count, decode, count, seed=0)
    first, last = batch["x"][:, 0, 0, :2].astype(int), batch["x"][:, -1, -1, :2].astype(int)
    return first, last


def test_random_crops_fill_the_ranges_of_scale_and_ratio_and_half_are_flipped():
    first, last = boxes(ramps(200, 250), 600, scale=(0.1, 0.3), ratio=(0.5, 2), flip=True)
    heights, widths = (np.abs(last - first) + 1).T
    areas, aspects = heights * widths / (200 * 250), np.log2(widths / heights)
    np.testing.assert_allclose(np.quantile(areas, [0, 0.5, 1]), [0.1, 0.2, 0.3], atol=0.015)
    np.testing.assert_allclose(np.quantile(aspects, [0, 0.5, 1]), [-1, 0, 1], atol=0.1)
    assert np.minimum(first, last).min(axis=0).tolist() == [0, 0]
    assert np.maximum(first, last).max(axis=0).tolist() == [199, 249]
    assert 0.44 < (last[:, 1] < first[:, 1]).mean() < 0.56
    assert (last[:, 0] > first[:, 0]).all()


def test_a_picture_that_no_random_box_fits_gets_a_centred_one():
    first, last = boxes(ramps(12, 240), 3, scale=(0.9, 1))
    assert (first == [0, 112]).all() and (last == [11, 127]).all()


def test_draws_belong_to_the_row_and_the_epoch():
    rows = [{"x": saved(small())}] * 12
    decode = bk.images.Decode("x", 16, crop="random", flip=True, mean=0.5, std=0.5)

    def epoch(loader):
        return np.concatenate([batch["x"] for batch in loader])

    plain = loader(rows, decode, seed=1)
    right = epoch(plain)
    assert len(np.unique(right, axis=0)) == 12
    assert not np.array_equal(epoch(plain), right)
    for options in (
        {"batch_size": 5},
        {"num_workers": 2},
        {"num_workers": 2, "pool": bk.Threads()},
    ):
        assert np.array_equal(epoch(loader(rows, decode, seed=1, **options)), right)
    for chain in (decode + dict, dict + decode, bk.transforms.Filter(bool) + decode):
        assert np.array_equal(epoch(loader(rows, chain, seed=1)), right)


def test_two_fields_draw_apart_and_the_other_fields_stay():
    rows = [{"a": saved(small()), "in": {"b": saved(small()), "n": n}} for n in range(4)]
    first, second = (bk.images.Decode(field, 8, crop="random") for field in ("a", "in.b"))
    (batch,) = loader(rows, first + second)
    assert batch["in"]["n"].tolist() == [0, 1, 2, 3] and isinstance(rows[0]["a"], bytes)
    assert batch["a"].shape == batch["in"]["b"].shape == (4, 8, 8, 3)
    assert not np.array_equal(batch["a"], batch["in"]["b"])


def test_views_are_successive_crops_of_one_file_and_to_names_them():
    rows = [{"x": saved(small(), "PNG"), "n": n} for n in range(4)]

    def decode(size, **options):
        return bk.images.Decode("x", size, crop="random", flip=True, **options)

    (ours,) = loader(rows, decode(20, views=2, to="large") + decode(8, views=3, to="small"), seed=0)
    assert ours.keys() == {"n", "large", "small"} and ours["small"].shape == (4, 3, 8, 8, 3)
    (right,) = loader(rows, decode(20, to="a") + decode(20, to="b") + decode(8), seed=0)
    assert np.array_equal(ours["large"], np.stack([right["a"], right["b"]], axis=1))
    assert np.array_equal(ours["small"][:, 0], right["x"])


def test_neighbours_that_share_a_decoding_give_what_each_would_alone():
    rows = [{"x": saved(small(), "PNG")}] * 3
    options = {"crop": "random", "flip": True}
    steps = [
        bk.images.Decode("x", 9, to="a", **options),
        bk.images.Decode("x", 7, to="b", views=2, channels_first=True, **options),
        bk.images.Decode("x", 5, to="c", **options),
        bk.images.Decode("x", 8, mean=0.5, **options),
    ]
    together, apart = (sum((x + end for x in steps[1:]), steps[0] + end) for end in (None, dict))
    (right,) = loader(rows, apart, seed=0)
    for chain in (together, together + dict):
        (ours,) = loader(rows, chain, seed=0)
        assert ours.keys() == right.keys() and all(np.array_equal(ours[k], right[k]) for k in ours)


def test_each_view_of_a_jpeg_file_has_all_the_rows_and_detail_that_it_needs():
    data = saved(photo(), quality=95, subsampling=0)
    for seed in range(4):
        options = {"crop": "random", "scale": (0.01, 0.3), "views": 4, "seed": seed}
        ours, right = (decoded(value, 40, **options) for value in (data, opened(data)))
        assert max(map(distance, ours, right)) < 3


def test_a_list_of_files_is_one_array_if_the_size_is_fixed_and_else_a_list():
    data = saved(small())
    rows = [{"x": [data] * count} for count in (2, 0, 1)]
    (batch,) = loader(rows, bk.images.Decode("x", (6, 8)), fields={"x": bk.Pad()})
    assert batch["x"].shape == (3, 2, 6, 8, 3)
    assert np.array_equal(batch["x"][0, 1], decoded(data, (6, 8)))
    (batch,) = loader(rows, bk.images.Decode("x", 22))
    assert [[x.shape for x in row] for row in batch["x"]] == [[(22, 30, 3)] * n for n in (2, 0, 1)]


def test_the_first_of_several_keys_is_taken_in_a_loader_and_in_a_call():
    rows = [{"jpg": saved(small())}, {"png": saved(small(), "PNG")}]
    decode = bk.images.Decode("jpg;png", (6, 8), to="image")
    (batch,) = loader(rows, decode)
    assert list(batch) == ["image"]
    assert np.array_equal(batch["image"], [decode(row)["image"] for row in rows])


Pair = collections.namedtuple("Pair", "image label")


@pytest.mark.parametrize("pair", [lambda *items: items, lambda *items: list(items), Pair])
def test_a_tuples_picture_is_named_by_its_place(pair):
    rows = [pair(small(), n) for n in range(4)]
    ((images, labels),) = loader(rows, bk.images.Decode(0, (88, 120)))
    assert (images == np.asarray(small())).all() and labels.tolist() == [0, 1, 2, 3]


def test_pictures_of_different_sizes_can_be_padded():
    rows = [{"x": saved(photo(size=size))} for size in ((40, 20), (20, 30))]
    (batch,) = loader(rows, bk.images.Decode("x", 10), fields={"x": bk.Pad(axis=(0, 1))})
    assert batch["x"].shape == (2, 15, 20, 3)


def test_pictures_are_written_straight_into_the_batch():
    rows = [{"x": saved(small())}] * 16
    batches = loader(rows, bk.images.Decode("x", 224, crop="center"), 16)
    written = []
    resample = bk.images._framing.resample

    def watched(pixels, box, out, *more):
        written.append(out.ctypes.data)
        resample(pixels, box, out, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchkit.images._framing.resample", watched)
        (batch,) = batches
    assert written == [picture.ctypes.data for picture in batch["x"]]


def test_it_prints_its_size_and_its_augmentation():
    decode = bk.images.Decode
    assert repr(decode("a")) == "Decode('a')"
    assert repr(decode(0, 256)) == "Decode(0, 256)"
    assert repr(decode("a", 8, crop="center")) == "Decode('a', (8, 8), crop='center')"
    assert repr(decode("a", 8, crop=0.5, flip=True)) == "Decode('a', (8, 8), crop=0.5, flip=True)"
