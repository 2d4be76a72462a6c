import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from tests.images.pictures import exif, loader, png, saved, small

pytestmark = pytest.mark.main_env

Decode = bk.images.Decode
DRAWN = {"masks": ["ids", "each"], "boxes": "boxes", "per_box": ["each", "classes"]}


def scene(seed, height=40, width=56):
    """Rectangles, each in its own mask. The picture's red is their ids times 20."""
    rng = np.random.default_rng(seed)
    count = seed % 5
    starts = rng.integers(0, (width, height), (count, 2))
    boxes = np.hstack([starts, rng.integers(starts + 1, (width + 1, height + 1))])
    each, ids = np.zeros((count, height, width), bool), np.zeros((height, width), np.uint16)
    for n, (left, top, right, bottom) in enumerate(boxes):
        each[n, top:bottom, left:right] = True
        ids[each[n]] = 1000 * (n + 1)
    image = np.dstack([ids // 50, ids * 0, ids * 0]).astype(np.uint8)
    return {"image": image, "ids": ids, "each": each, "boxes": boxes, "classes": np.arange(count)}


def picture(array):
    from PIL import Image

    return Image.fromarray(array)


def refused(sample, *arguments, **options):
    with pytest.raises(bk.SampleError) as caught:
        loader([sample], Decode("image", *arguments, **options)).peek()
    return str(caught.value)


def first(sample, *arguments, seed=0, **options):
    """Through a loader, for its seed."""
    decode = Decode("image", *arguments, **options)
    return loader([sample], decode, seed=seed, collate_fn=lambda rows: rows[0]).peek()


@settings(max_examples=120)
@given(
    st.integers(0, 10**6),
    st.tuples(st.integers(5, 60), st.integers(5, 60)),
    st.integers(1, 70) | st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from([None, "center", 0.6, "random"]),
)
def test_no_mask_gains_a_value_and_boxes_enclose_their_masks(seed, whole, size, crop):
    before = scene(seed, *whole)
    options = {"crop": crop, "flip": True, "seed": seed}
    after = first(before, size, **DRAWN, **options)
    assert np.array_equal(after["image"], first(before, size, **options)["image"])
    assert after["ids"].dtype == np.uint16 and after["each"].dtype == bool
    assert after["ids"].shape == after["each"].shape[1:] == after["image"].shape[:2]
    assert set(after["ids"].flat) <= set(before["ids"].flat)
    assert set(after["ids"].flat) <= {0, *(1000 * (after["classes"] + 1))}

    rows, columns = np.indices(after["ids"].shape) + 0.5
    assert len(after["boxes"]) == len(after["each"]) == len(after["classes"])
    for (left, top, right, bottom), mask in zip(after["boxes"], after["each"]):
        assert 0 <= left < right <= mask.shape[1] and 0 <= top < bottom <= mask.shape[0]
        depth = np.min([columns - left, right - columns, rows - top, bottom - rows], axis=0)
        assert mask[depth > 1e-3].all() and not mask[depth < -1e-3].any()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_masks_lie_on_the_picture_whichever_way_they_were_drawn(kind, orientation):
    from PIL import Image

    stored = scene(4)
    turn = [None, None, 0, 3, 1, 5, 4, 6, 2][orientation]

    def shown(array):
        return (
            array if turn is None else np.asarray(picture(array).transpose(Image.Transpose(turn)))
        )

    tagged = {
        key: saved(picture(stored[key]), kind, exif=exif(orientation)) for key in ("image", "ids")
    }
    options = {"crop": "random", "flip": True, "masks": "ids"}
    for flag, view in (True, shown), (False, np.asarray):
        right = first({key: view(stored[key]) for key in tagged}, 30, **options)
        for ids in (view(stored["ids"]), tagged["ids"]):
            ours = first({**tagged, "ids": ids}, 30, exif=flag, **options)
            assert np.array_equal(ours["ids"], right["ids"])
            assert np.abs(ours["image"].astype(int) - right["image"]).max() <= 1
    if orientation > 1:
        assert "exif=True" in refused(tagged, **options, size=30)


def test_boxes_on_a_turned_photograph_are_refused_until_exif_says_how_they_were_drawn():
    sample = {"image": saved(small(), exif=exif(6)), "boxes": [[0, 0, 100, 100]]}
    assert "exif=False" in refused(sample, boxes="boxes")
    assert first(sample, boxes="boxes", exif=True)["boxes"].tolist() == [[0, 0, 88, 100]]
    assert first(sample, boxes="boxes", exif=False)["boxes"].tolist() == [[0, 0, 100, 88]]


def test_hugging_face_does_not_turn_a_photograph_under_its_boxes():
    import datasets

    rows = {"image": [saved(small(), exif=exif(6))], "objects": [{"bbox": [[0, 0, 100, 100]]}]}
    table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    for source in (table, table.to_iterable_dataset(), bk.sources.Subset(table, [0])):
        with pytest.raises(bk.SampleError, match="exif=False"):
            loader(source, Decode("image", boxes="objects.bbox")).peek()
        batch = loader(source, Decode("image", boxes="objects.bbox", exif=False)).peek()
        assert batch["objects"]["bbox"].tolist() == [[[0, 0, 100, 88]]]


def as_array(row):
    row = dict(row)
    return {"pixels": np.asarray(row.pop("image")), **row}


def as_arrays(rows):
    return {"pixels": list(map(np.asarray, rows["image"])), "bbox": rows["bbox"]}


@pytest.mark.parametrize("route", ["function", "stream", "rename", "with_transform", "mode"])
def test_hugging_face_does_not_turn_it_for_what_comes_before_decode(route):
    import datasets

    def pixels(file, workers=0, **options):
        table = datasets.Dataset.from_dict({"image": [file], "bbox": [[[0, 0, 100, 100]]]})
        table = table.cast_column("image", datasets.Image("RGBA" if route == "mode" else None))
        decode = Decode("image" if route == "mode" else "pixels", boxes="bbox", to="x", **options)
        source, chain = {
            "function": (table, as_array + decode),
            "stream": (table.to_iterable_dataset(), as_array + decode),
            "rename": (table, bk.transforms.Rename({"image": "pixels"}) + decode),
            "with_transform": (table.with_transform(as_arrays), decode),
            "mode": (table, decode),
        }[route]
        with loader(source, chain, num_workers=workers) as made:
            return next(iter(made))["x"][0]

    assert np.array_equal(pixels(saved(small(), "PNG")), small())
    turned = saved(small(), "PNG", exif=exif(6))
    with pytest.raises(bk.SampleError, match="exif=False"):
        pixels(turned)
    assert np.array_equal(pixels(turned, 1, exif=False), small())
    assert np.array_equal(pixels(turned, exif=True), np.rot90(small(), -1))
    for orientation in range(2, 9) if route == "function" else ():
        tiff = saved(small(), "TIFF", exif=exif(orientation), compression="tiff_lzw")
        assert np.array_equal(pixels(tiff, exif=False), small())


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8])
def test_a_picture_without_objects_leaves_the_dtype_of_the_others_masks(dtype):
    rows = [{"image": small(), "m": masks} for masks in ([], [np.ones((88, 120), dtype)])]
    batch = loader(rows, Decode("image", masks="m"), fields={"m": bk.Pad()}).peek()
    assert batch["m"].dtype == dtype


def mask_files():
    rng = np.random.default_rng(0)
    ids, deep = rng.integers(0, 21, (6, 9), np.uint8), rng.integers(0, 2**16, (6, 9, 3), np.uint16)
    palette = picture(ids)
    palette.putpalette(rng.integers(0, 256, 768, np.uint8).tobytes())
    yield ids, saved(palette, "PNG", transparency=0)
    yield ids, palette
    yield ids, b"P5 9 6 20 " + ids.tobytes()
    yield ids > 9, saved(picture(ids > 9), "PNG")
    yield deep, png(9, 6, 16, 2, deep.astype(">u2"))
    yield deep[:, :, 0] // 16, b"P5 9 6 4095 " + (deep[:, :, 0] // 16).astype(">u2").tobytes()
    for values in (ids, deep[:, :, 0], deep.astype(np.uint8)):
        yield values, saved(picture(values), "PNG")
    for values in (ids.astype(np.int32) - 70_000, ids / np.float32(7)):
        yield values, saved(picture(values), "TIFF")


def test_a_mask_keeps_its_values_and_dtype_beside_a_picture_or_alone():
    for values, file in mask_files():
        beside = Decode("image", (12, 18), masks="m")({"image": np.zeros((6, 9), "u1"), "m": file})
        right = values.repeat(2, 0).repeat(2, 1)
        for ours in (beside["m"], Decode("m", (12, 18), mode="P")({"m": file})["m"]):
            assert ours.dtype == right.dtype and ours.shape == right.shape
            assert ours.tobytes() == right.tobytes()


def test_masks_may_be_lists_of_files_have_channels_or_be_missing(tmp_path):
    sample = scene(3)
    (tmp_path / "0.png").write_bytes(saved(picture(sample["each"][0]), "PNG"))
    files = [tmp_path / "0.png", *(saved(picture(each), "PNG") for each in sample["each"][1:])]
    sample |= {
        "files": files,
        "colours": sample["image"],
        "none": None,
        "empty": [],
        "lists": sample["ids"].tolist(),
    }
    names = ["ids", "each", "files", "colours", "none", "empty", "lists"]
    ours = first(sample, (7, 9), crop="random", masks=names, channels_first=True)
    assert np.array_equal(ours["files"], ours["each"]) and ours["each"].shape == (3, 7, 9)
    assert np.array_equal(ours["colours"][0], ours["ids"] // 50)
    assert np.array_equal(ours["lists"], ours["ids"])
    assert ours["none"] is None and ours["empty"].shape == (0, 7, 9)


def test_a_tuple_names_its_masks_and_boxes_by_place():
    sample = scene(4)
    right = first(sample, 20, crop="random", **DRAWN)
    rows = [(sample["image"], sample["ids"], {"boxes": sample["boxes"]})]
    decode = Decode(0, 20, crop="random", masks=1, boxes="2.boxes")
    _, ids, target = loader(rows, decode, seed=0).peek()
    assert np.array_equal(ids[0], right["ids"])
    assert np.array_equal(target["boxes"][0], right["boxes"])


def test_each_view_has_its_own_masks_and_boxes():
    sample = scene(4)
    ours = first(sample, 16, crop="random", flip=True, views=5, **DRAWN)
    assert ours["image"].shape == (5, 16, 16, 3) and ours["ids"].shape == (5, 16, 16)
    assert len(np.unique(ours["ids"], axis=0)) > 1
    for ids, each, boxes in zip(ours["ids"], ours["each"], ours["boxes"], strict=True):
        assert len(each) == len(boxes) and np.array_equal(each.any(axis=0), ids > 0)


def test_batches_are_the_same_on_any_workers_and_route_and_after_a_resume():
    def as_stored(seed):
        sample = scene(seed)
        lists = {key: sample[key].tolist() for key in ("boxes", "classes")}
        files = {key: saved(picture(sample[key]), "PNG") for key in ("image", "ids")}
        points = [[[1.5, 2]] * 3] * len(sample["boxes"])
        return {**sample, **lists, **files, "names": list(map(str, lists["classes"])), "p": points}

    rows = list(map(as_stored, range(22)))
    options = {**DRAWN, "per_box": ["each", "classes", "names", "p"]}
    decode = Decode("image", 24, crop="random", flip=True, **options)
    fields = {"each": bk.Pad(), "boxes": bk.Pad(), "classes": bk.Pad(-1), "p": bk.Pad()}

    def made(transform=decode, **more):
        return loader(rows, transform, shuffle=True, seed=2, fields=fields, **more)

    def epoch(batches):
        return [
            {k: (v.dtype, v.shape, v.tobytes()) if k != "names" else v for k, v in batch.items()}
            for batch in batches
        ]

    right = epoch(made())
    assert epoch(made(decode + dict)) == epoch(made(bk.transforms.Filter(bool) + decode)) == right
    assert epoch(made(num_workers=2, pool=bk.Threads())) == right
    with made(num_workers=2) as stopped:
        batches = iter(stopped)
        assert epoch([next(batches), next(batches)]) == right[:2]
        resumed = made()
        resumed.load_state_dict(stopped.state_dict())
        assert epoch(resumed) == epoch(batches) == right[2:]
    assert rows[4]["boxes"] == scene(4)["boxes"].tolist()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": np.zeros((20, 28))}, "the shape (20, 28), and the picture is 40 high"),
        (
            {"ids": {"bytes": b"\x89PNG", "path": "m.png"}},
            "mask 'm.png' in field 'ids' that is cut",
        ),
        ({"each": [np.zeros((40, 56)), np.zeros((4, 5))]}, "differ in shape"),
        ({"boxes": [[1, 1, 5, 5], [30, 9, 5, 20]]}, "one is [30.0, 9.0, 5.0, 20.0]"),
        ({"boxes": [[1, 1, 5, 5], [1, 1, 5, np.nan]]}, "nan"),
        ({"boxes": [[0.1, 0.1, 0.5, 1]] * 2}, "between 0 and 1"),
        ({"boxes": [1, 1, 5, 5]}, "their shape is (4,)"),
        ({"classes": [7]}, "2 boxes and 1 entries in field 'classes'"),
        ({"classes": 7}, "2 boxes and no entries"),
        ({"image": [scene(2)["image"]] * 2}, "one of several"),
    ],
)
def test_masks_and_boxes_that_do_not_fit_are_a_bad_row(change, words):
    assert words in refused({**scene(2), **change}, (8, 8), **DRAWN)


def test_a_mask_whose_axes_are_unclear_is_refused():
    sample = {"image": np.zeros((3, 3), "u1"), "m": np.zeros((3, 3, 3))}
    assert "either pair" in refused(sample, masks="m")
    assert first({**sample, "m": sample["m"][..., None]}, 6, masks="m")["m"].shape == (3, 6, 6, 1)


def test_two_decodes_of_one_file_do_not_move_the_same_boxes():
    both = Decode("image", 8, to="a", boxes="boxes") + Decode("image", 9, to="b", boxes="boxes")
    with pytest.raises(ValueError, match=re.escape("both move the field 'boxes'")):
        loader([scene(1)], both).peek()
