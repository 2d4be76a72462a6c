"""What an order asks of the cache: a limit under which pieces are fetched once, and early word."""

import gzip
import itertools
import re
import uuid

import numpy as np
import pytest

import batchkit as bk
from batchkit._files import _ahead
from batchkit._files._cache import Cache
from batchkit.sources import Concat, Folder, JsonLines, Mix, Subset
from tests.plan.pieces import InPieces
from tests.support import eventually

pytestmark = pytest.mark.main_env

FILES, ROWS, PIECE = 96, 20, 20_000


def text(number):
    return "".join(f"{row:999}\n" for row in range(ROWS * number, ROWS * (number + 1))).encode()


@pytest.fixture(scope="module")
def bucket():
    import fsspec

    memory, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    memory.pipe({f"{root}/{number:02}.jsonl": text(number) for number in range(FILES)})
    yield root
    memory.rm(root, recursive=True)


@pytest.fixture(scope="module")
def lines(bucket, tmp_path_factory):
    """Makes the source with a cache of that limit, which holds its indexes and nothing else."""
    cache = tmp_path_factory.mktemp("cache")
    JsonLines(bucket, cache_dir=cache)

    def make(limit):
        for path in cache.glob("pieces/*.piece"):
            path.unlink()
        return JsonLines(bucket, cache_dir=cache, cache_limit=limit)

    return make


@pytest.fixture
def fetched(monkeypatch):
    names, write = [], Cache.write

    def counted(cache, name, *arguments, **options):
        descriptor = write(cache, name, *arguments, **options)
        names.append(name)
        return descriptor

    monkeypatch.setattr(Cache, "write", counted)
    return names


def figure(error):
    return int(re.search(r"at least (\d+)", str(error.value))[1])


def mixed_up(source):
    return Subset(source, np.random.default_rng(0).permutation(len(source)))


@pytest.mark.parametrize(
    "wrap, shuffle, words",
    [
        (lambda source: source, True, "A full shuffle"),
        (lambda source: Concat([[0], Subset(source, range(0, 1920, 2))]), True, "A full shuffle"),
        (lambda source: Mix([source, [0]], [9, 1]), True, "A full shuffle"),
        (lambda source: Mix([source], [1], shuffle=True), False, "the Mix shuffle=False"),
        (lambda source: Concat([mixed_up(source)]), False, "not sorted"),
    ],
)
def test_a_full_shuffle_that_does_not_fit_names_by_file_and_a_limit(lines, wrap, shuffle, words):
    with pytest.raises(bk.SourceError, match=r"shuffle=bk.ByFile\(\)") as error:
        bk.Loader(wrap(lines(24 * PIECE)), shuffle=shuffle)
    assert words in str(error.value)
    assert FILES * PIECE < figure(error) < 1.5 * FILES * PIECE
    assert len(bk.Loader(wrap(lines(figure(error))), 4, shuffle=shuffle).peek()) == 4


@pytest.mark.parametrize(
    "wrap, shuffle",
    [
        (lambda source: source, False),
        (lambda source: Subset(source, range(1919, -1, -1)), False),
        (lambda source: Subset(source, range(400)), True),
        (lambda source: Subset(source, range(0, 1920, ROWS)), True),
        (lambda source: Mix([source], [1], length=400, shuffle=False), True),
        (mixed_up, bk.ByFile(4, 2)),
    ],
)
def test_an_order_that_needs_few_pieces_at_once_is_not_refused(lines, wrap, shuffle):
    source = wrap(lines(24 * PIECE))
    with bk.Loader(source, 4, shuffle=shuffle, transform=lambda row: {"row": row}) as loader:
        batch = next(iter(loader))
    assert batch["row"].tolist() == [source[row] for row in batch.indices]


def test_a_folder_of_any_size_can_be_shuffled_in_full(bucket, tmp_path):
    source = Folder(bucket, cache_dir=tmp_path, cache_limit=8 * PIECE)
    assert len(bk.Loader(source, 2, shuffle=True).peek()["data"]) == 2


def test_local_files_are_refused_only_if_they_are_unpacked_into_a_small_cache(tmp_path):
    for number in range(8):
        (tmp_path / f"{number}.jsonl").write_bytes(text(number))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(text(number)))
    where = {"cache_dir": tmp_path / "cache", "cache_limit": 4 * PIECE}
    for source in JsonLines(tmp_path / "*.jsonl", **where), JsonLines(tmp_path / "*.gz"):
        assert len(bk.Loader(source, 4, shuffle=True).peek()) == 4
    with pytest.raises(bk.SourceError, match="ByFile"):
        bk.Loader(JsonLines(tmp_path / "*.gz", **where), shuffle=True)


@pytest.mark.parametrize(
    "by, world_size, size, pieces",
    [
        (bk.ByFile(), 1, 16, 40),
        (bk.ByFile(), 2, 8, 20),
        (bk.ByFile(), 2, 3, 25),  # Steps of six rows bring five of the lanes to each rank.
        (bk.ByFile(4, 2), 1, 8, 6),
        (bk.ByFile(1, 1), 1, 8, 2),
    ],
)
def test_by_file_names_a_limit_under_which_each_piece_is_fetched_about_once(
    lines, fetched, by, world_size, size, pieces
):
    def run(limit):
        shard = bk.Shard(0, world_size)
        with bk.Loader(lines(limit), size, shuffle=by, shard=shard, backend="numpy") as loader:
            return [row for batch in loader for row in batch.tolist()]

    with pytest.raises(bk.SourceError, match=f"up to {pieces} pieces") as error:
        run(3 * PIECE)
    assert not fetched
    assert len(set(run(figure(error)))) == FILES * ROWS // world_size
    assert len(fetched) <= 1.1 * len(set(fetched))


def test_pieces_that_are_large_still_come_ahead_many_at_a_time(lines, fetched, monkeypatch):
    monkeypatch.setattr(_ahead, "_MOST_BYTES", PIECE)
    source = lines("1 GB")
    ahead = source.__reader__.stored.ahead()
    ahead.expect(np.arange(FILES), np.arange(FILES))
    assert eventually(lambda: len(fetched) == 16)
    ahead.stop()


@pytest.mark.parametrize("size, steps_ahead", [(8, 1024), (256, 256), (8192, 32)])
def test_a_source_hears_of_its_rows_many_steps_before_they_are_read(lines, size, steps_ahead):
    # Only a source that has a cache is told, so it gets one through a part with no rows.
    source = Concat([InPieces([10**6] * 100), Subset(lines(10**9), range(0))])
    runs = []
    source.__reader__.needs = lambda rows, places: runs.append(rows) or ()
    with bk.Loader(source, size, shuffle=bk.ByFile(), backend="numpy") as loader:
        batches = iter(loader)
        read = [next(batches)["row"]]
        assert sum(map(len, runs)) == 2 * 8192
        read += [batch["row"] for batch in itertools.islice(batches, 2 * steps_ahead)]
    read, heard = np.concatenate(read), np.concatenate(runs)
    assert (heard[: len(read)] == read).all()
    assert steps_ahead <= (len(heard) - len(read)) / size <= 2 * steps_ahead


@pytest.mark.parametrize(
    "order", [{"sampler": [900, 3]}, {"batch_sampler": bk.ByLength([1] * 1920, batch_size=2)}]
)
def test_a_sampler_gets_one_warning_if_the_source_does_not_fit(lines, caplog, order):
    next(iter(bk.Loader(lines(24 * PIECE), **order)))
    [warning] = caplog.messages
    assert "ByFile" in warning
    bk.Loader(lines(int(re.search(r"at least (\d+)", warning)[1])), **order)
    assert caplog.messages == [warning]


@pytest.mark.parametrize("limit", [{"batch_size": 4}, {"max_tokens": 200}])
def test_by_length_with_by_file_fetches_each_piece_about_once(lines, fetched, caplog, limit):
    lengths = np.random.default_rng(0).integers(1, 100, FILES * ROWS)
    options = {"batch_sampler": bk.ByLength(lengths, **limit), "shuffle": bk.ByFile(8, 2)}
    with pytest.raises(bk.SourceError, match="pieces at a time") as error:
        next(iter(bk.Loader(lines(3 * PIECE), **options)))
    assert figure(error) < FILES * PIECE / 4
    with bk.Loader(lines(figure(error)), backend="numpy", **options) as loader:
        assert sorted(row for batch in loader for row in batch.tolist()) == [*range(FILES * ROWS)]
    assert len(fetched) <= 1.1 * FILES
    assert not caplog.messages
