import collections
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchkit as bk
from batchkit.sources import Concat, Interleave, Mix, Subset
from tests.support import Rows, Stream, indices, plain


def values(loader):
    return [value for batch in loader for value in plain(batch)]


@pytest.mark.parametrize("count", [0, 2])
def test_concat_joins_sources_of_any_kind_and_finds_rows_again(count):
    source = Concat([[{"i": 7}], [], {"i": np.arange(2)}, Rows(1)])
    (batch,) = bk.Loader(source, 9, num_workers=count)
    assert plain(batch) == {"i": [7, 0, 1, 0]}
    assert plain(source.locate(batch.indices)) == [[0, 2, 2, 3], [0, 0, 1, 0]]
    assert (len(source), source[-2], len(list(source))) == (4, {"i": 1}, 4)


@pytest.mark.parametrize("whole", [list(range(10, 15)), np.arange(10, 15)])
@pytest.mark.parametrize("rows", [[0, 2, 4], range(0, 5, 2), np.arange(5) % 2 == 0])
def test_subset_takes_numbers_a_range_or_a_mask(whole, rows):
    source = Subset(whole, rows)
    assert values(bk.Loader(source, 2)) == list(source) == [10, 12, 14]
    assert source.locate([2, 0]).tolist() == [4, 0]


@pytest.mark.parametrize("rows", [[5], [-1], range(9), [0.5], [True]])
def test_subset_refuses_rows_that_are_not_there(rows):
    with pytest.raises(bk.SourceError):
        Subset(range(5), rows)


def test_a_stream_cannot_be_combined_by_number():
    with pytest.raises(bk.SourceError, match=r"source 1 is a stream.\n.*Interleave"):
        Concat([[1], Stream([2])])


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 7)), min_size=1, max_size=4))
def test_mix_has_exactly_its_weights_all_along_and_leaves_no_row_out(parts):
    parts = [(3, 1), *parts]
    sources = [[(number, row) for row in range(size)] for number, (size, _) in enumerate(parts)]
    shares = np.array([weight for _, weight in parts]) / sum(weight for _, weight in parts)
    mix = Mix(sources, shares)
    picks = np.eye(len(parts))[[number for number, _ in mix]]
    assert np.allclose(picks.mean(0), shares, rtol=0, atol=1e-12)
    assert abs(np.cumsum(picks - shares, 0)).max() <= len(parts) / 2
    assert set(mix) == {row for source, share in zip(sources, shares) if share for row in source}


@pytest.mark.parametrize("count", [0, 2])
def test_mix_goes_on_through_its_sources_from_epoch_to_epoch(count):
    sources = [range(90), range(100, 103)]
    mix = Mix(sources, [0.9, 0.1], length=10)
    loader = bk.Loader(mix, 4, shuffle=True, transform=lambda v: {"v": v}, num_workers=count)
    batches = [batch for _ in range(10) for batch in loader]
    counts = collections.Counter(value for batch in batches for value in batch["v"].tolist())
    assert counts == {**dict.fromkeys(range(90), 1), 100: 4, 101: 3, 102: 3}
    for batch in batches:
        found = zip(*mix.locate(batch.indices, batch.epoch))
        assert [sources[part][row] for part, row in found] == batch["v"].tolist()


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")]])
def test_mix_refuses_weights_that_mean_nothing(weights):
    with pytest.raises(ValueError, match="weights"):
        Mix([[1], [2]], weights)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 5}, {"num_workers": 2, "pool": bk.Threads()}]
)
def test_interleave_takes_turns_in_a_fixed_order(options):
    streams = [Stream([1, 2, 3]), [], lambda: iter([10]), np.array([20, 21])]
    for at_once, order in ((None, [1, 10, 20, 2, 21, 3]), (2, [1, 10, 2, 20, 3, 21])):
        source = Interleave(streams, at_once=at_once)
        assert values(bk.Loader(source, 4, **options)) == list(source) == order
    long = Interleave([range(100), range(100, 164), range(200, 233)])
    assert values(bk.Loader(long, 7, **options)) == list(long)
    rows = indices(bk.Loader(long, 197, transform=lambda v: {"v": v}, **options))
    assert rows == [list(range(197))]


def test_each_stream_is_read_once_in_one_worker(tmp_path):
    def stream(name):
        with open(tmp_path / name, "x"):
            return ({"pid": os.getpid()} for _ in range(100))

    loader = bk.Loader(Interleave([lambda: stream("a"), lambda: stream("b")]), 200, num_workers=2)
    (batch,) = loader
    assert batch["pid"].tolist() == loader.worker_pids * 100


def test_generators_can_be_interleaved_once():
    loader = bk.Loader(Interleave([iter([1, 2]), iter([3])]), 9, num_workers=2)
    assert values(loader) == [1, 3, 2]
    with pytest.raises(bk.SourceError, match="one-shot"):
        list(loader)


def test_a_cycled_mix_gives_every_row_and_finds_it_again():
    sources = [range(8), range(100, 104)]
    mix = Mix(sources, [1, 1])
    loader = bk.Loader(mix, 2, shuffle=True, batches_per_epoch=2, transform=lambda v: {"v": v})
    batches = [batch for _ in range(4) for batch in loader]
    found = [sources[n][row] for b in batches for n, row in zip(*mix.locate(b.indices, b.epoch))]
    assert found == [value for batch in batches for value in batch["v"]]
    assert set(found) == {*sources[0], *sources[1]}


@pytest.mark.parametrize("kind", [list, tuple, "pandas"])
@pytest.mark.parametrize("transform", [None, dict])
def test_nested_parts_with_columns_of_objects_give_their_own_rows(kind, transform):
    def table(start, stop):
        numbers, texts = np.arange(start, stop), [f"row {row}" for row in range(start, stop)]
        if kind != "pandas":
            return {"i": numbers, "text": kind(texts)}
        pd = pytest.importorskip("pandas")
        return pd.DataFrame({"i": numbers, "text": pd.Series(texts, dtype=object)})

    inner = Concat([Subset(table(10, 20), range(8, 0, -3)), table(0, 0), table(20, 22)])
    source = Concat(
        [Subset(table(0, 5), [4, 0, 4]), inner, Subset(table(5, 9), []), Subset(inner, [3, 0])]
    )
    wanted = np.array([4, 0, 4, 18, 15, 12, 20, 21, 20, 18])
    for part, rows in (source, wanted), (Concat([Subset(table(0, 5), [4]), inner]), wanted[2:8]):
        for batch in bk.Loader(part, 4, shuffle=True, transform=transform):
            own = rows[batch.indices].tolist()
            assert plain(batch) == {"i": own, "text": [f"row {row}" for row in own]}


def test_columns_stay_side_by_side_when_a_list_of_one_part_changes_length():
    first, second = ({"i": np.arange(n, n + 2), "text": [f"r{n}", f"r{n + 1}"]} for n in (0, 2))
    source = bk.sources.Concat([first, second])
    first["text"].append("new")
    (batch,) = bk.Loader(source, 4)
    assert (batch["i"].tolist(), batch["text"]) == ([0, 1, 2, 3], ["r0", "r1", "r2", "r3"])
    del first["text"][1:]
    with pytest.raises(bk.SampleError, match="row 1"):
        list(bk.Loader(source, 4))
