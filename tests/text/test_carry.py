import io
import itertools

import numpy as np
import pytest

import batchkit as bk
from batchkit.text import Packed
from tests.support import Rows, everything, plain


def picture(number):
    return np.full((2, 3), number, "u1")


def chat(row):
    sample = {"ids": [row + 1] * (row % 5 + 1), "n": row, "file": b"%d" % row}
    held = [picture(row), [picture(row), picture(row + 100)], None, []]
    return sample if row % 5 == 4 else {**sample, "image": held[row % 4]}


def pictures_in(rows):
    numbers = ([[row], [row, row + 100], [], []][row % 4] for row in rows if row % 5 < 4)
    return [picture(number).tolist() for number in itertools.chain(*numbers)]


CHATS = list(map(chat, range(24)))
PACKED = Packed(CHATS, 6, field="ids", carry=["image", "n", "file"])


def assert_carried(batches, packed=PACKED):
    seen = []
    for batch in batches:
        for at, rows in enumerate(map(list, packed.locate(batch.indices))):
            assert type(batch["image"]) is type(batch["image"][at]) is list
            assert plain(batch["image"][at]) == pictures_in(rows)
            assert (batch["n"][at], batch["file"][at]) == (rows, [b"%d" % row for row in rows])
            seen += rows
    assert sorted(seen) == list(range(24))


@pytest.mark.parametrize("size", [1, 3])
def test_each_packed_row_has_a_list_of_what_its_segments_carry(backend, size):
    batches = list(bk.Loader(PACKED, size, shuffle=True, backend=backend))
    assert_carried(batches)
    kinds = {type(one) for batch in batches for row in batch["image"] for one in row}
    assert kinds == {type(batches[0]["ids"])}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "transform", [None, dict, bk.transforms.Filter(bool)], ids=["columns", "samples", "blocks"]
)
def test_what_is_carried_is_the_same_on_any_route_and_after_a_resume(transform, workers):
    def loader(workers):
        return bk.Loader(PACKED, 2, shuffle=True, transform=transform, num_workers=workers)

    with loader(workers) as first, loader(0) as resumed:
        batches = list(itertools.islice(first, 3))
        resumed.load_state_dict(first.state_dict())
        batches += resumed
    assert_carried(batches)
    assert list(map(everything, batches)) == list(map(everything, loader(0)))


def test_carried_lists_stay_whole_in_sources_of_packed_rows():
    for source in (bk.sources.Cached(PACKED), bk.sources.Concat([PACKED, []])):
        assert_carried(bk.Loader(source, 1))


def test_carried_arrays_can_be_laid_end_to_end():
    for batch in bk.Loader(PACKED, 4, fields={"image": bk.Ragged("offsets")}):
        each = [pictures_in(rows) for rows in PACKED.locate(batch.indices)]
        assert plain(batch["image"]) == list(itertools.chain(*each))
        assert np.diff(plain(batch["offsets"])).tolist() == list(map(len, each))


def test_a_list_of_numbers_is_one_entry():
    rows = [{"ids": [1, 2], "box": [0, 1, 2, 3]}, {"ids": [3], "box": [4, 5, 6, 7]}]
    (batch,) = bk.Loader(Packed(rows, 3, field="ids", carry="box"))
    assert batch["box"] == [[[0, 1, 2, 3], [4, 5, 6, 7]]]


def test_a_source_may_refill_its_buffers():
    ids, image = np.zeros(2, "i4"), picture(0)

    def refill(row):
        ids[:] = image[:] = row
        return {"ids": ids, "image": image}

    packed = Packed(Rows(3, refill), 6, field="ids", carry="image")
    (batch,), (rows,) = bk.Loader(packed), packed.locate([0])
    assert plain(batch["ids"]) == [rows.repeat(2).tolist()]
    assert plain(batch["image"]) == [plain(list(map(picture, rows)))]


@pytest.mark.parametrize("how", ["split", "truncate"])
def test_only_rows_that_carry_nothing_are_cut(how):
    rows = [{"ids": [1] * 6, "image": None}, {"ids": [2] * 2, "image": b"x"}]
    options = {"field": "ids", "too_long": how, "carry": "image"}
    packed = Packed(rows, 4, **options)
    assert [row["image"] for row in packed] == [[], [b"x"]]
    rows[0]["image"] = b"y"
    for fail in (lambda: Packed(rows, 4, lengths=[6, 2], **options), lambda: packed[0]):
        with pytest.raises(bk.SourceError, match=r"row 0 .* carries 'image', so it cannot be cut"):
            fail()


@pytest.mark.parametrize(
    ("rows", "carry", "error", "message"),
    [
        ([{"ids": [], "image": b"x"}], "image", bk.SourceError, "row 0 .* has no steps"),
        (CHATS, "imag", bk.SourceError, "'imag', but no row"),
        (CHATS, "ids", ValueError, "both packed and carried"),
        (CHATS, "positions", ValueError, "adds a field 'positions'"),
        (CHATS, None, TypeError, "carry must name a field"),
    ],
)
def test_misuse_of_carry_is_explained(rows, carry, error, message):
    with pytest.raises(error, match=message):
        Packed(rows, 6, field="ids", carry=carry)


@pytest.mark.main_env
@pytest.mark.parametrize("kind", ["list", "dataset"])
def test_carried_pictures_are_decoded_in_the_order_of_their_tokens(kind):
    import datasets
    from PIL import Image

    def png(number):
        Image.new("RGB", (4 + number, 4), (number,) * 3).save(file := io.BytesIO(), "png")
        return file.getvalue()

    source = [{"ids": [n] * (n % 4 + 1), "image": [png(n)] * (n % 3)} for n in range(12)]
    if kind == "dataset":
        features = datasets.Features(ids=[datasets.Value("int32")], image=[datasets.Image()])
        source = datasets.Dataset.from_list(source, features)
    packed = Packed(source, 4, field="ids", carry="image")
    for size, rule in [(None, None), ((2, 2), bk.Keep()), ((2, 2), bk.Ragged())]:
        decode = bk.images.Decode("image", size)
        for batch in bk.Loader(packed, 2, transform=decode, fields=rule and {"image": rule}):
            wanted = [n for n in np.concatenate(packed.locate(batch.indices)) for _ in range(n % 3)]
            pictures = batch["image"] if rule == bk.Ragged() else itertools.chain(*batch["image"])
            assert [int(one[0, 0, 0]) for one in pictures] == wanted


@pytest.mark.main_env
@pytest.mark.parametrize("kind", ["Audio", "Video"])
def test_hugging_face_decodes_no_sound_or_video_that_is_carried_or_left_out(kind):
    import datasets
    import pyarrow as pa
    import soundfile

    from tests.video.videos import file_of

    soundfile.write(sound := io.BytesIO(), np.linspace(0, 1, 80), 8000, format="WAV")
    data, decode = {
        "Audio": (sound.getvalue(), bk.audio.Decode("x")),
        "Video": (file_of("h264"), bk.video.Decode("x", frames=2)),
    }[kind]
    features = datasets.Features(ids=[datasets.Value("int32")], x=getattr(datasets, kind)())
    table = pa.table({"ids": [[1, 2], [], [3]], "x": [{"bytes": data, "path": None}, None, None]})
    dataset = datasets.Dataset(table.cast(features.arrow_schema))
    for source in (dataset, bk.sources.Subset(dataset, [2, 1, 0])):
        (batch,) = bk.Loader(Packed(source, 3, field="ids", carry="x"), transform=decode)
        assert plain(batch["x"]) == [[decode({"x": data})["x"].tolist()]]
        (batch,) = bk.Loader(Packed(source, 3, field="ids"))
        assert plain(batch["ids"]) == [[1, 2, 3]]
