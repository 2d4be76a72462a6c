import array
import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.text import Encode, Packed, Vocab
from tests.support import Rows, Stream, everything, plain


def sequences(lengths):
    return [{"ids": [1000 * row + at + 1 for at in range(n)]} for row, n in enumerate(lengths)]


ROWS = sequences([5, 2, 8, 3, 0, 1, 6, 4, 4, 7])


def first_fit_decreasing(sizes, capacity):
    rooms = []
    for size in sorted(sizes, reverse=True):
        at = next((at for at, room in enumerate(rooms) if room >= size), len(rooms))
        rooms[at : at + 1] = [(rooms[at] if at < len(rooms) else capacity) - size]
    return len(rooms)


def test_a_row_has_whole_sequences_with_their_segments_and_positions():
    packed = Packed([{"ids": [7, 8]}, {"ids": [1, 2, 3]}], 6, field="ids", pad=-1)
    assert plain(list(packed)) == [
        {
            "ids": [1, 2, 3, 7, 8, -1],
            "segment_ids": [1, 1, 1, 2, 2, 0],
            "positions": [0, 1, 2, 0, 1, 0],
        }
    ]
    assert (plain(packed.locate([0])), packed.fill) == ([[1, 0]], 5 / 6)


@settings(max_examples=100)
@given(st.lists(st.integers(0, 30) | st.integers(0, 4), max_size=30), st.integers(1, 24))
def test_every_step_is_there_once_and_only_what_is_too_long_is_cut(lengths, length):
    rows = sequences(lengths)
    packed = Packed(rows, length, field="ids", too_long="split")
    everywhere = list(range(len(packed)))
    pieces = []
    for row, sources, spans in zip(packed, packed.locate(everywhere), packed.spans(everywhere)):
        assert row["segment_ids"].max() == len(sources)
        assert not row["ids"][row["segment_ids"] == 0].any()
        for segment, (source, (start, stop)) in enumerate(zip(sources, spans), 1):
            own = row["segment_ids"] == segment
            assert row["ids"][own].tolist() == rows[source]["ids"][start:stop]
            assert row["positions"][own].tolist() == list(range(stop - start))
            pieces.append((source, start, stop))
    assert sorted(pieces) == [
        (row, start, min(start + length, whole))
        for row, whole in enumerate(lengths)
        for start in range(0, whole, length)
    ]
    assert len(packed) == first_fit_decreasing([stop - start for _, start, stop in pieces], length)


def test_a_million_lengths_are_planned_over_99_percent_full_without_reading_a_row():
    lengths = np.random.default_rng(0).lognormal(4.5, 1, 10**6).astype(int) + 1
    unread = Rows(len(lengths), lambda row: 1 / 0)
    packed = Packed(unread, 2048, field="ids", lengths=lengths, too_long="split")
    assert packed.fill == lengths.sum() / (len(packed) * 2048) >= 0.99


def test_the_plan_that_saved_states_count_in_never_changes():
    lengths = np.arange(5000) ** 2 % 97
    packed = Packed(list(map(range, lengths)), 80, field=None, too_long="split")
    found = [rows.tolist() for rows in packed.locate(range(len(packed)))]
    assert zlib.crc32(repr(found).encode()) == 2257506039


def test_a_batch_of_any_backend_leads_back_to_its_sequences(backend):
    packed = Packed(ROWS, 8, field="ids")
    options = {"num_workers": 2, "pool": bk.Threads(), "index_field": "row", "backend": backend}
    with bk.Loader(packed, 2, shuffle=True, **options) as loader:
        batches = list(loader)
    assert sum(batch.size for batch in batches) == 5
    for batch in batches:
        assert plain(packed.locate(batch["row"])) == plain(packed.locate(batch.indices))
        for ids, sources in zip(plain(batch["ids"]), packed.locate(batch.indices)):
            assert ids == [number for row in sources for number in ROWS[row]["ids"]]


def test_encoded_text_is_packed_alike_in_processes():
    texts = ["a b c", "b", "c a", "a a a a"] * 5
    encoded = bk.sources.Cached(texts, Encode(Vocab.build(texts), None))
    packed = Packed(encoded, 5, field=None)
    with bk.Loader(packed, 3, num_workers=2) as loader:
        assert list(map(everything, loader)) == list(map(everything, bk.Loader(packed, 3)))
    assert packed.fill == 1


def test_fields_of_one_length_are_packed_together_and_keep_dtype_and_shape(backend):
    rows = [
        {"x": bk.convert(np.full((n, 2), n, "f4"), backend), "y": np.full(n, n, "i2"), "z": "other"}
        for n in (1, 2)
    ]
    (row,) = Packed(rows, 4, field=["x", "y"], pad={"y": -100})
    assert list(row) == ["x", "y", "segment_ids", "positions"]
    assert (row["x"].tolist(), row["x"].dtype) == ([[2, 2], [2, 2], [1, 1], [0, 0]], "f4")
    assert (row["y"].tolist(), row["y"].dtype) == ([2, 2, 1, -100], "i2")


def model_rows(**options):
    rows = [np.uint16([5, 6, 7, 8, 9, 10]), np.uint16([3])]
    rows = [{"input_ids": ids, "labels": ids, "attention_mask": ids > 0} for ids in rows]
    return list(Packed(rows, 4, field=list(rows[0]), too_long="split", **options))


def test_rows_of_input_ids_are_a_models_arguments():
    first, second = model_rows(pad=2)
    assert first["input_ids"].dtype == first["labels"].dtype == np.int64
    assert plain(second) == {
        "input_ids": [9, 10, 3, 2],
        "labels": [-100, 10, -100, -100],
        "segment_ids": [1, 1, 2, 0],
        "position_ids": [0, 1, 0, 0],
        "use_cache": False,
    }
    padded = [{"input_ids": [1, 0], "attention_mask": [1, n]} for n in (1, 0)]
    with pytest.raises(bk.SourceError, match=r"(?s)row 1 .* attention_mask.*padding=False"):
        Packed(padded, 4, field=list(padded[0]))[0]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"positions": "position_ids"}, [-100, 10, -100, -100]),
        ({"positions": None}, [9, 10, 3, -100]),
        ({"positions": "positions", "pad": -1}, [9, 10, 3, -1]),
        ({"positions": "positions", "pad": {"labels": 0}}, [9, 10, 3, 0]),
    ],
)
def test_rows_with_named_positions_keep_their_fields(options, labels):
    row = model_rows(**options)[1]
    assert row["labels"].tolist() == labels
    assert "attention_mask" in row and "use_cache" not in row


def test_a_state_resumes_on_the_same_plan_only():
    def loader(rows=ROWS, length=8):
        return bk.Loader(Packed(rows, length, field="ids"), shuffle=True)

    first, resumed = loader(), loader()
    seen = list(itertools.islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert list(map(everything, [*seen, *resumed])) == list(map(everything, loader()))
    for other in (loader(length=9), loader(ROWS[::-1])):
        assert len(other) == len(first)
        with pytest.raises(bk.StateError, match="source="):
            other.load_state_dict(first.state_dict())


def test_a_source_that_collates_in_getitems_is_read_row_by_row():
    class Collating(Rows):
        def __getitems__(self, rows):
            return np.array(rows), np.array(rows)

    source = Collating(2, lambda row: array.array("H", [5] * (row + 1)))
    assert Packed(source, 4, field=None, pad={"ids": 9})[0]["ids"].tolist() == [5, 5, 5, 9]


def test_the_source_is_told_the_epoch():
    class ByEpoch(Rows):
        def set_epoch(self, epoch):
            self.function = lambda row: [epoch]

    loader = bk.Loader(Packed(ByEpoch(2, lambda row: [9]), 2, field=None))
    assert [plain(batch["ids"]) for _ in range(2) for batch in loader] == [[[0, 0]], [[1, 1]]]


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (ROWS, {"length": 6}, bk.SourceError, r"(?s)row 2 has length 8.*too_long='split'"),
        (ROWS, {"too_long": "drop"}, ValueError, "'split' or 'truncate'"),
        (ROWS, {"length": 0}, ValueError, "at least 1"),
        (ROWS, {"lengths": [1]}, bk.SourceError, "1 lengths, but the source has 10 rows"),
        (ROWS[:1], {"lengths": [4]}, bk.SourceError, "length 5 in row 0 .* planned for 4"),
        (ROWS[:2], {"lengths": [5, 0]}, bk.SourceError, "length 2 in row 1 .* planned for 0"),
        ([{"ids": [], "y": [1]}], {"field": ["ids", "y"]}, bk.SourceError, "'y' has length 1"),
        ([{"ids": np.array(["a"])}], {}, bk.SourceError, "encode it first"),
        (ROWS, {"field": "idz"}, bk.SourceError, "row 0 .* no field 'idz'"),
        (ROWS, {"field": ["ids", "positions"]}, ValueError, "adds a field 'positions'"),
        (ROWS, {"pad": {"labels": -100}}, ValueError, "pad has a value for 'labels'"),
        (Stream(ROWS), {}, bk.SourceError, "Cached"),
        ([{"ids": "text"}], {}, bk.SourceError, "encode it first"),
        ([{"ids": [1]}, {"ids": None}], {}, bk.SourceError, "None in row 1"),
        ([{"ids": np.ones(2, "u1")}], {"pad": -1}, bk.SourceError, "padding value -1"),
        ([{"ids": [1], "y": [1, 2]}], {"field": ["ids", "y"]}, bk.SourceError, "'y' has length 2"),
        (Rows(3, lambda row: {"ids": [1 // (2 - row)]}), {}, bk.SampleError, "reading row 2"),
    ],
)
def test_misuse_is_explained(source, options, error, message):
    with pytest.raises(error, match=message):
        list(bk.Loader(Packed(source, **{"length": 8, "field": "ids", **options})))


def test_truncating_keeps_the_start_of_a_long_sequence():
    packed = Packed(ROWS, 4, field="ids", too_long="truncate")
    found = {}
    for row, numbers in zip(packed, packed.locate(range(len(packed)))):
        for segment, number in enumerate(numbers.tolist(), 1):
            assert number not in found
            found[number] = row["ids"][row["segment_ids"] == segment].tolist()
    assert found == {number: row["ids"][:4] for number, row in enumerate(ROWS) if row["ids"]}
    assert packed.fill == sum(map(len, found.values())) / (4 * len(packed))


def test_the_state_of_split_rows_does_not_fit_truncated_ones():
    split, truncated = (
        bk.Loader(Packed(sequences([5, 3]), 4, field="ids", too_long=how))
        for how in ("split", "truncate")
    )
    assert len(split) == len(truncated)
    with pytest.raises(bk.StateError):
        truncated.load_state_dict(split.state_dict())


def test_the_added_fields_can_be_renamed_or_left_out():
    usual = Packed(ROWS, 8, field="ids")[3]
    renamed = Packed(ROWS, 8, field="ids", positions="position_ids", segment_ids=None)[3]
    assert plain(renamed) == plain({"ids": usual["ids"], "position_ids": usual["positions"]})
    own = Packed([{"positions": [4, 5]}], 2, field="positions", positions=None)[0]
    assert plain(own) == {"positions": [4, 5], "segment_ids": [1, 1]}
    for names in ({"positions": "ids"}, {"positions": "segment_ids"}):
        with pytest.raises(ValueError, match="Choose another name with positions="):
            Packed(ROWS, 8, field="ids", **names)


def test_a_row_has_the_dtype_that_it_has_alone_whatever_it_is_read_with():
    packed = Packed([[1, 2, 3], [0.5] * 2, np.uint8([1, 2, 3])], 3, field=None)
    together = packed.__getitems__([0, 1, 2])
    assert [row["ids"].dtype for row in together] == [row["ids"].dtype for row in packed]
    assert plain(together) == plain(list(packed))


def test_a_folder_of_cached_rows_is_packed_like_its_rows(tmp_path):
    rows = [{"input_ids": row["ids"], "x": row["ids"]} for row in ROWS]
    found, wanted = (
        bk.Loader(Packed(source, 5, field=["input_ids", "x"], too_long="split"), 3)
        for source in (bk.sources.Cached(rows, path=tmp_path), rows)
    )
    assert list(map(everything, found)) == list(map(everything, wanted))
