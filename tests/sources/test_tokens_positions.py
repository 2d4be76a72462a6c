import copy
import itertools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.sources import Cached, Mix, Tokens
from batchkit.sources._tokens import _files, _positions
from tests.sources.test_tokens import IDS, LENGTHS, SHIFTS, assert_rows
from tests.sources.token_files import bare, datatrove, fairseq, megatron, npy, rows_of
from tests.support import plain

SIZES = st.lists(st.integers(0, 3) | st.integers(0, 25), max_size=6)
FILES = st.lists(SIZES, min_size=1, max_size=4)


def with_positions(ids, sizes, length, shift=False):
    """The rows of tokens whose documents have these sizes."""
    owners = [number for number, size in enumerate(sizes) for _ in range(size)]
    rows = rows_of(list(map(int, ids)), length, shift)
    for number, row in enumerate(rows):
        runs = itertools.groupby(owners[number * length :][:length])
        row["at"] = [at for _, run in runs for at, _ in enumerate(run)]
    return rows


def in_sentences(path, ids, sizes):
    """Megatron's, with a sequence for each two tokens, and none for an empty document."""
    split = [[2] * (size // 2) + [1] * (size % 2) for size in sizes]
    return megatron(path, ids, list(itertools.chain(*split)), np.cumsum([0, *map(len, split)]))


def never_ended(path, ids, sizes):
    return megatron(path, ids, sizes, [0])


def indexed(folder, files):
    """Files with an index each, whose documents have these sizes, and all their tokens."""
    ids = np.arange(sum(map(sum, files)), dtype="u2")
    parts = np.split(ids, np.cumsum(list(map(sum, files)))[:-1].astype(int))
    writers = [megatron, fairseq, datatrove, in_sentences, never_ended]
    return [
        writers[(n + len(ids)) % 5](Path(folder, f"{n}"), part.astype(["u2", "i4"][n % 2]), sizes)
        for n, (part, sizes) in enumerate(zip(parts, files))
    ], ids


@pytest.mark.parametrize("cached", [False, True])
@settings(max_examples=30)
@given(SIZES.filter(any), LENGTHS, SHIFTS, st.sampled_from([None, 0]))
def test_positions_restart_at_each_row_of_a_source(cached, sizes, length, shift, eos):
    # The documents hold the eos too, where it ends nothing.
    documents = [{"input_ids": np.arange(size) % 3} for size in sizes]
    ended = [[*row["input_ids"], *[eos] * (eos is not None)] for row in documents]
    expected = with_positions(itertools.chain(*ended), list(map(len, ended)), length, shift)
    with tempfile.TemporaryDirectory() as folder:
        rows = Cached(documents, path=folder) if cached else documents
        assert_rows(Tokens(rows, length, eos=eos, shift=shift, positions="at"), expected)


@settings(max_examples=60)
@given(FILES, LENGTHS, SHIFTS)
def test_positions_restart_at_the_documents_of_each_index(files, length, shift):
    with tempfile.TemporaryDirectory() as folder:
        paths, ids = indexed(folder, files)
        expected = with_positions(ids, list(itertools.chain(*files)), length, shift)
        assert_rows(Tokens(paths, length, shift=shift, positions="at"), expected)


@pytest.mark.main_env("fsspec")
@settings(max_examples=20)
@given(FILES, LENGTHS, SHIFTS)
def test_a_remote_index_gives_the_same_positions(tmp_path_factory, files, length, shift):
    import fsspec

    memory, folder = fsspec.filesystem("memory"), tmp_path_factory.mktemp("remote")
    paths, ids = indexed(folder, files)
    memory.pipe({str(path): path.read_bytes() for path in folder.iterdir()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_files, "SPAN", 32)
        urls = [f"memory://{path}" for path in paths]
        source = Tokens(urls, length, shift=shift, positions="at", cache_dir=folder / "cache")
    assert_rows(source, with_positions(ids, list(itertools.chain(*files)), length, shift))
    memory.rm(str(folder), recursive=True)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 3) | st.integers(1, 150), min_size=1), LENGTHS | st.just(70), SHIFTS)
def test_positions_restart_after_each_eos_and_not_at_a_files_start(sizes, length, shift):
    ids = np.concatenate([np.arange(size, dtype="u2")[::-1] for size in sizes])
    expected = with_positions(ids, sizes, length, shift)
    with tempfile.TemporaryDirectory() as folder:
        paths = [npy(Path(folder, f"{n}"), part) for n, part in enumerate(np.array_split(ids, 3))]
        for tokens in (ids, paths):
            assert_rows(Tokens(tokens, length, eos=0, shift=shift, positions="at"), expected)


@pytest.fixture
def of_each_kind(tmp_path):
    """Three sources with the same rows, and those rows."""
    sizes = [3, 1, 12, 8, 5, 1, 20]
    documents = [np.arange(size, dtype="u2")[::-1] for size in sizes]
    ids = np.concatenate(documents)
    path = megatron(tmp_path / "a", ids, sizes)
    cached = Cached([{"input_ids": ids[:-1]} for ids in documents], path=tmp_path / "b")
    sources = [
        Tokens(tokens, 4, eos=eos, shift=True, positions="at")
        for tokens, eos in [(path, None), (path, 0), (cached, 0)]
    ]
    return sources, with_positions(ids, sizes, 4, shift=True)


@pytest.mark.parametrize("pool", [None, bk.Processes("spawn")])
def test_workers_give_the_same_positions(pool, of_each_kind):
    sources, expected = of_each_kind
    assert_rows(bk.sources.Concat(sources), expected * 3, num_workers=1, pool=pool)


@pytest.mark.parametrize("kinds", [(0, 1, 2), (0, 0, 0), (1, 1, 1)])
def test_a_mix_keeps_each_rows_positions(kinds, of_each_kind):
    sources, expected = of_each_kind
    mix = Mix([copy.copy(sources[kind]) for kind in kinds], [1, 2, 3], seed=0)
    for batch in bk.Loader(mix, 7, backend="numpy"):
        _, rows = mix.locate(batch.indices, epoch=0)
        assert plain(batch) == {name: [expected[row][name] for row in rows] for name in expected[0]}


def test_positions_outlive_the_fields_that_are_dropped(of_each_kind):
    sources, expected = of_each_kind
    for source in sources:
        (batch,) = bk.Loader(source, 99, fields={"input_ids": bk.Drop(), "targets": bk.Drop()})
        assert plain(batch) == {"at": [row["at"] for row in expected]}


def test_a_run_can_take_up_positions(of_each_kind, tmp_path):
    state = bk.Loader(Tokens(tmp_path / "a.bin", 4, shift=True)).state_dict()
    for source in of_each_kind[0][:2]:
        bk.Loader(source).load_state_dict(state)


def test_an_index_travels_by_its_path(tmp_path):
    path = megatron(tmp_path / "a", np.zeros(50_000, "u2"), [1] * 50_000)
    source = Tokens(path, 5, positions="at")
    source[3]
    assert len(pickle.dumps(source)) < 10_000


def test_an_index_that_is_out_of_order_is_named(tmp_path):
    path = megatron(tmp_path / "a", IDS.astype("u2"), [20] * 5, [0, 1, 3, 2, 4, 5])
    with pytest.raises(bk.SourceError, match=r"documents of .*a\.bin is damaged"):
        Tokens(path, 100, positions="at")[0]


@pytest.mark.parametrize(
    ("write", "options", "error", "message"),
    [
        (npy, {}, bk.SourceError, r"(?s)a\.npy has no index.*as eos"),
        (lambda path, ids: ids, {}, ValueError, "as eos"),
        (bare, {"dtype": "u2", "eos": 2**16}, bk.SourceError, "cannot be among the uint16"),
        (lambda path, ids: ids, {"eos": 2**16}, bk.SourceError, "cannot be among the uint16"),
        (megatron, {"eos": 0}, bk.SourceError, "(?s)ends with 65099, not with eos=0.*Leave eos"),
        (megatron, {"positions": True}, TypeError, "such as 'position_ids'"),
        (megatron, {"positions": "input_ids"}, ValueError, "both 'input_ids'"),
        (megatron, {"positions": "targets", "shift": True}, ValueError, "adds a field 'targets'"),
    ],
)
def test_positions_that_cannot_be_known_are_explained(write, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Tokens(write(tmp_path / "a", IDS.astype("u2")), 4, **{"positions": "at", **options})


NUMBERS = st.lists(st.integers(-2, 40) | st.sampled_from([2**63 - 1, -(2**63)]), max_size=8)


@settings(max_examples=100)
@given(NUMBERS, st.none() | NUMBERS, st.booleans(), st.sampled_from([1, 2, 8]), LENGTHS)
def test_the_kernel_equals_numpy_on_any_index(offsets, picks, in_order, unit, length):
    def unaligned(numbers):
        data = np.array(sorted(numbers) if in_order else numbers, "<i8").tobytes()
        return np.frombuffer(b"\0" + data, "<i8", offset=1)

    def counted(count):
        out = np.full((len(rows), length), -7)
        try:
            count(np.array([0, 13, 40]), lambda number: bounds, rows, out)
        except IndexError:
            return None
        return out.tolist()

    bounds = _positions.Bounds(unaligned(offsets), unaligned(picks) if picks else None, unit)
    rows = np.arange(40 // length)[::-1].copy()
    assert counted(_positions.by_bounds) == counted(_positions.by_bounds_with_numpy)
