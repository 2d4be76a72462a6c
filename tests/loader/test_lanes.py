"""Streams under a loader: what is read where, and what happens when something goes wrong."""

import collections
import dataclasses
import functools
import gc
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import types

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Streams
from batchkit.transforms import Filter
from tests.support import everything


def numbered(streams, rows):
    return [range(1000 * n, 1000 * n + rows) for n in range(streams)]


def logged(folder, streams, rows):
    """Streams that note in a file each row that is read, in whatever process."""

    def read(stream):
        for row in stream:
            with (folder / "read").open("a") as file:
                file.write(f"{row}\n")
            yield {"row": row}

    return [functools.partial(read, stream) for stream in numbered(streams, rows)]


def rows_read(folder):
    rows = [int(line) for line in (folder / "read").read_text().split()]
    (folder / "read").unlink()
    return rows


def values(batches):
    batches = (batch["row"] if isinstance(batch, dict) else batch for batch in batches)
    return [row for batch in batches for row in batch.tolist()]


def load(source, batch_size=4, **options):
    return bk.Loader(source, batch_size, backend="numpy", **options)


def test_a_rank_reads_only_its_share(tmp_path, workers):
    everyone = []
    for rank in range(4):
        source = Streams(logged(tmp_path, 16, 10), shuffle=True)
        with load(source, shard=bk.Shard(rank, 4, even=False), **workers) as loader:
            own = values(loader)
        assert sorted(rows_read(tmp_path)) == sorted(own) and len(own) == 40
        everyone += own
    assert sorted(everyone) == sorted(itertools.chain(*numbered(16, 10)))


@pytest.mark.parametrize("options", [{}, {"transform": dict, "shuffle_window": 8}])
def test_a_resume_late_in_the_epoch_rereads_no_finished_stream(tmp_path, workers, options):
    source = Streams(logged(tmp_path, 8, 64), lanes=2)
    batches = iter(loader := load(source, **options))
    list(itertools.islice(batches, 120))
    state, rest = loader.state_dict(), values(batches)
    rows_read(tmp_path)
    with load(source, **options, **workers) as resumed:
        resumed.load_state_dict(state)
        assert values(resumed) == rest and len(rest) == 32
    assert sorted(rows_read(tmp_path)) == [*range(6000, 6064), *range(7000, 7064)]


def test_indices_are_unique_and_locate_gives_stream_and_position(any_pool):
    source = Streams(numbered(5, 7), lanes=3, shuffle=True)
    with load(source, shuffle_window=5, **any_pool) as loader:
        pairs = list(loader.indexed())
    streams, positions = source.locate(np.concatenate([rows for rows, _ in pairs]))
    assert (1000 * streams + positions).tolist() == values(batch for _, batch in pairs)
    assert len(set(zip(streams.tolist(), positions.tolist()))) == 35


def test_shuffle_deals_the_streams_anew_in_each_epoch_and_by_the_seed():
    def epochs(seed):
        loader = load(Streams(numbered(12, 1), lanes=2, shuffle=True), 6, seed=seed)
        return [values(loader) for _ in range(3)]

    assert epochs(0) == epochs(0) != epochs(1)
    assert len({frozenset(epoch[:6]) for epoch in epochs(0)}) == 3


def test_every_lane_mixes_the_corpora_in_proportion_and_cycles_each_by_itself():
    small = [range(-10 * n - 3, -10 * n) for n in range(2)]
    source = Streams([numbered(4, 500), small, [range(1)]], lanes=2, weights=[0.75, 0.25, 0])
    batches = list(load(source, 20, batches_per_epoch=30))
    assert {int((batch < 0).sum()) for batch in batches} <= {4, 5, 6}
    counts = collections.Counter(values(batches))
    assert {count for row, count in counts.items() if row >= 0} == {1}
    assert {count for row, count in counts.items() if row < 0} <= {24, 25, 26}


def test_a_short_lane_is_not_cycled_while_a_long_one_has_rows_left():
    loader = load(Streams([range(6), range(100, 130)], lanes=2), 3, batches_per_epoch=26)
    counts = collections.Counter(values(loader))
    assert len(counts) == 36 and set(counts.values()) <= {2, 3}


def test_a_stream_may_refill_one_buffer(any_pool):
    def refilled(first):
        buffer = np.zeros(3)
        for row in range(first, first + 40):
            buffer[:] = row
            yield {"x": buffer}

    source = Streams([functools.partial(refilled, first) for first in (0, 40)], lanes=2)
    for options in ({}, {"shuffle_window": 9}):
        with load(source, 16, **options, **any_pool) as loader:
            assert sorted(x for batch in list(loader) for x in batch["x"][:, 2]) == [*range(80)]


def test_a_batch_is_read_transformed_and_collated_in_one_worker():
    def read():
        return ({"read": os.getpid()} for _ in range(10))

    with load(
        Streams([read] * 4, lanes=4),
        transform=lambda row: {**row, "transform": os.getpid()},
        batch_transform=lambda batch: {**batch, "batch": np.full(batch.size, os.getpid())},
        num_workers=2,
    ) as loader:
        pids = [set(np.concatenate(list(batch.values())).tolist()) for batch in loader]
        assert pids == [{pid} for pid in loader.worker_pids] * 6


def test_rules_filler_and_the_index_field_apply_to_a_lanes_batches(workers):
    rows = [{"ids": [n] * n} for n in range(1, 4)]
    options = {"fields": {"ids": bk.Pad()}, "pad_last": True, "index_field": "index"}
    with load(Streams([rows]), 2, **options, **workers) as loader:
        first, last = loader
    assert first["ids"].tolist() == [[1, 0], [2, 2]]
    assert (last["index"].tolist(), last.valid.tolist()) == ([2, -1], [True, False])


def test_draws_of_streams_transforms_and_batches_do_not_depend_on_the_workers():
    def noisy():
        return ([random.random(), bk.rng().random()] for _ in range(40))

    def run(**workers):
        with load(
            Streams([noisy] * 3, lanes=3),
            8,
            transform=lambda row: [*row, np.random.rand(), bk.rng().random()],
            collate_fn=lambda rows: np.append(rows, [random.random(), bk.rng().random()]),
            **workers,
        ) as loader:
            return values(loader) + values(loader)

    draws = run()
    assert run(num_workers=2) == draws and len(set(draws)) == len(draws)


@pytest.mark.parametrize("max_errors", [0, 100])
def test_a_lanes_draws_and_bad_rows_do_not_depend_on_the_batch_size(max_errors):
    def draw(row):
        if max_errors and row % 97 == 0:
            raise KeyError(row)
        return row + random.random() * bk.rng().random()

    def drawn(size, skipped=0):
        chain = Filter(lambda row: np.random.rand() < 0.9) + draw
        options = {"transform": chain, "max_errors": max_errors, "seed": 1, "backend": "numpy"}
        first, again = (
            bk.Loader(Streams(numbered(3, 900), lanes=1), size, **options) for _ in "ab"
        )
        rows = [row for batch in itertools.islice(first, skipped) for row in batch.tolist()]
        again.load_state_dict(first.state_dict())
        return rows + [row for batch in again for row in batch.tolist()]

    assert drawn(7) == drawn(500) == drawn(500, 2) == drawn(256, 3)


def test_workers_that_start_afresh_give_the_same_batches():
    source = Streams([functools.partial(range, n, 50, 3) for n in range(3)], lanes=2)
    with load(source, num_workers=1, pool=bk.Processes("spawn")) as loader:
        assert values(loader) == values(load(source))


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 50, "transform": Filter(bool)}])
def test_a_killed_worker_loses_and_repeats_no_row(options):
    source = Streams(numbered(6, 150), lanes=3)
    with load(source, num_workers=2, **options) as loader:
        batches = []
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step in (3, 120):
                os.kill(loader.worker_pids[step % 2], signal.SIGKILL)
    assert values(batches) == values(load(source, **options))


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"batches_per_epoch": 400}])
def test_quick_batches_that_travel_together_have_their_own_rows_dtypes_and_states(options):
    def rows(first):
        for row in range(1001):
            dtype, fraction = "f4" if 600 <= row < 604 else "i2", 0.5 if row == 802 else 0
            yield {"row": first + row + fraction, "x": np.full(2, row, dtype)}

    def run(**workers):
        source = Streams([functools.partial(rows, first) for first in (0, 2000, 4000)], lanes=2)
        with load(source, **options, **workers) as loader:
            kept = [(batch, loader.state_dict()) for _ in range(2) for batch in loader]
        return [(everything(b), b["row"].dtype, b["x"].dtype, state) for b, state in kept]

    assert run(num_workers=2) == run()


@pytest.mark.parametrize("fault", [bk.SampleError, bk.CollateError])
def test_an_error_among_quick_batches_comes_at_its_own_step(fault):
    def rows():
        yield from (np.full(2, row) for row in range(1006))
        yield np.zeros(3 if fault is bk.CollateError else -1)
        yield np.zeros(2)

    seen = []
    with load(Streams([rows]), num_workers=1) as loader, pytest.raises(fault, match="row 1006"):
        seen += (batch[:, 0].tolist() for batch in loader)
    assert seen == np.arange(1004).reshape(-1, 4).tolist()


def test_the_streams_of_a_pass_that_was_left_are_closed(tmp_path, any_pool):
    def read():
        with tempfile.NamedTemporaryFile(dir=tmp_path):
            yield from itertools.count()

    kept = {"pool": bk.Processes(persistent=True)} if any_pool else {}
    with load(Streams([read] * 2, lanes=2), **kept | any_pool) as loader:
        for _ in range(4):
            list(itertools.islice(loader, 4))
            gc.collect()
        assert len(list(tmp_path.iterdir())) <= 2


def test_workers_that_have_no_lane_get_one_warning(caplog):
    for streams, warnings in ((2, 0), (1, 1)):
        with load(Streams(numbered(streams, 4)), num_workers=2, pool=bk.Threads()) as loader:
            list(loader), list(loader)
        assert caplog.text.count("1 of the loader's 2 workers will stay idle") == warnings


def test_a_resume_checks_the_fields_of_a_dataclass_and_not_the_order_of_keys():
    def resumed(before, now):
        loader, other = (load(Streams([[row] * 8])) for row in (before, now))
        next(iter(loader))
        other.load_state_dict(loader.state_dict())
        return len(list(other))

    assert resumed({"a": 1, "b": 2}, {"b": 2, "a": 1}) == 1
    row = dataclasses.make_dataclass("Row", ["a"])
    with pytest.raises(bk.StateError, match="gives others"):
        resumed(row(1), row(2))


def test_a_resume_checks_rows_that_are_plain_objects():
    def loader(rows):
        source = Streams([[{"x": types.SimpleNamespace(row=row)} for row in rows]])
        return load(source, transform=lambda row: row["x"].row)

    first, same, other = loader(range(99)), loader(range(99)), loader(range(99)[::-1])
    list(itertools.islice(first, 10))
    same.load_state_dict(first.state_dict()), other.load_state_dict(first.state_dict())
    assert values(same) == [*range(40, 99)]
    with pytest.raises(bk.StateError, match="gives others"):
        next(iter(other))


def test_a_resume_notices_a_run_of_rows_that_has_changed_places_with_a_later_one():
    loader = load(Streams([range(1200)]), 100)
    list(itertools.islice(loader, 10))
    swapped = [*range(600), *range(1050, 1200), *range(750, 1050), *range(600, 750)]
    resumed = load(Streams([swapped]), 7)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(bk.StateError, match="gives others"):
        next(iter(resumed))


def shuffling():
    return random.Random().sample(range(400), 400)


def test_a_stream_that_differs_after_a_crash_is_an_error():
    with load(Streams([shuffling]), num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        os.kill(loader.worker_pids[0], signal.SIGKILL)
        with pytest.raises(bk.StateError, match="lost or repeated"):
            list(batches)


@pytest.mark.parametrize(
    ("now", "how"),
    [
        (shuffling, "gives others"),
        ([*range(70), *range(71, 100)], "gives others"),
        (range(50), "ends after 50"),
    ],
)
def test_a_difference_in_what_a_resume_skips_is_an_error(now, how, workers):
    loader = load(Streams([range(100)]))
    list(itertools.islice(loader, 20))
    with load(Streams([now]), **workers) as resumed:
        resumed.load_state_dict(loader.state_dict())
        with pytest.raises(bk.StateError, match=f"80 rows of stream 0 .* {how}"):
            next(iter(resumed))


@pytest.mark.parametrize(
    ("options", "changed"),
    [({"transform": int}, 0), ({"shuffle_window": 4}, 0), ({"shuffle_window": 90}, 40)],
)
def test_a_difference_within_the_open_block_or_window_is_an_error(options, changed):
    loader = load(Streams([range(100)]), **options)
    next(iter(loader))
    resumed = load(Streams([[*range(changed), *range(changed + 1, 101)]]), **options)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(bk.StateError, match="lane 0 gives other samples"):
        next(iter(resumed))


def test_a_function_that_returns_a_path_is_not_read_as_letters():
    with pytest.raises(bk.SampleError, match=r"iterable of rows, not 'a\.txt'"):
        list(load(Streams([lambda: "a.txt"])))


def test_skipping_to_a_place_does_not_count_against_the_timeout():
    def slow():
        for row in range(300):
            time.sleep(pause)
            yield row

    pause = 0
    loader = load(Streams([slow]), 10)
    list(itertools.islice(loader, 29))
    pause = 0.005
    with load(Streams([slow]), 10, num_workers=1, timeout=1) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert values(resumed) == [*range(290, 300)]


def test_bad_rows_are_skipped_up_to_max_errors_and_named(any_pool):
    source = Streams(numbered(2, 9), lanes=2)
    options = {"transform": lambda row: row // (row % 1000 != 5), **any_pool}
    with load(source, max_errors=2, **options) as loader:
        assert [len(batch) for batch in loader] == [4] * 4
        assert [part.tolist() for part in source.locate(loader.skipped)] == [[0, 1], [5, 5]]
    with (
        load(source, max_errors=1, **options) as loader,
        pytest.raises(bk.SampleError, match=r"(?s)position 5 of stream 1.*max_errors=1"),
    ):
        list(loader)


@pytest.mark.parametrize("options", [{}, {"transform": int}])
def test_a_stream_that_fails_is_named_and_the_next_try_goes_on(tmp_path, any_pool, options):
    def flaky():
        yield from range(9)
        (tmp_path / "mended").stat()
        yield from range(9, 12)

    with load(Streams([range(-8, 0), flaky], lanes=1), **options, **any_pool) as loader:
        batches = iter(loader)
        assert values(itertools.islice(batches, 4)) == [*range(-8, 8)]
        with pytest.raises(bk.SampleError, match="row 9 of stream 1 failed: FileNotFoundError"):
            next(batches)
        (tmp_path / "mended").touch()
        assert values(batches) == [8, 9, 10, 11]


def test_samples_that_do_not_collate_are_an_error_at_their_step(workers):
    with load(Streams([[np.zeros(1)] * 3 + [np.zeros(2)]]), 2, **workers) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(bk.CollateError, match="row 3"):
            next(batches)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Streams([[], []]), {"batches_per_epoch": 2}, "is empty"),
        (Streams(numbered(2, 600)), {"transform": Filter(callable)}, "left no sample"),
        (
            Streams(numbered(2, 600)),
            {"transform": Filter(callable), "batches_per_epoch": 2},
            "left no sample",
        ),
        (Streams([[[1]], [[]]], lanes=1, weights=[1, 1]), {"batches_per_epoch": 2}, "corpus 1"),
        (Streams([functools.partial(iter, iter([1]))]), {"batches_per_epoch": 2}, "afresh"),
    ],
)
def test_streams_that_give_nothing_are_not_waited_on_for_ever(source, options, message):
    with pytest.raises(bk.SourceError, match=message):
        list(load(source, **options))


def test_lanes_too_short_for_drop_last_are_not_blamed_on_a_filter():
    assert list(load(Streams(numbered(2, 3)), transform=Filter(bool), drop_last=True)) == []


def test_a_lane_that_has_no_sample_does_not_hold_up_the_cycles_of_the_others():
    source = Streams([[], range(4), range(100, 104)], lanes=3)
    loader = load(source, transform=Filter(lambda row: row < 100), batches_per_epoch=5)
    assert values(loader) == [0, 1, 2, 3] * 5


def test_streams_hear_the_epoch():
    class Counting:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 2)

    loader = load(Streams([Counting()]), 2)
    assert [values(loader), values(loader)] == [[0, 0], [1, 1]]
    assert values(load(Streams([Counting()]), 2, batches_per_epoch=3)) == [0, 0, 1, 1, 2, 2]


def test_outside_a_loader_the_lanes_give_a_row_each_in_turn():
    assert list(Streams([["a", "b"], ["c"], ["d"]], lanes=2)) == list("acbd")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Streams("a.jsonl"), TypeError, "must be a list of streams"),
        (lambda: Streams(["a.jsonl"]), TypeError, "functools.partial"),
        (lambda: Streams([iter([1])]), TypeError, "one-shot"),
        (lambda: Streams([{"text": "a"}]), TypeError, "looks like one row"),
        (lambda: Streams(bk.sources.Concat([[[1]]])), TypeError, "rows by number"),
        (lambda: Streams({range(2), range(3)}), TypeError, "Pass a list"),
        (lambda: Streams([list], weights=[1]), TypeError, "a list of its own"),
        (lambda: Streams([[[1]]], weights={0: 1}), TypeError, "list of numbers"),
        (lambda: Streams([]), bk.SourceError, "no stream"),
        (lambda: Streams([[1]], lanes=0), ValueError, "lanes"),
        (lambda: Streams([[[1]]], weights=[1, 2]), ValueError, "1 corpora but 2 weights"),
        (lambda: Streams([[[1]]], weights=[float("nan")]), ValueError, "finite"),
        (lambda: Streams([numbered(3, 1)], weights=[1]), bk.SourceError, "pass lanes=3"),
        (lambda: load(Streams([numbered(8, 1)], weights=[1])), ValueError, "batches_per_epoch"),
        (lambda: load(Streams(numbered(8, 1)), shard=bk.Shard(0, 2)), ValueError, "even=False"),
        (
            lambda: load(Streams(numbered(9, 1)), shard=bk.Shard(0, 9, even=False)),
            ValueError,
            "lanes=9",
        ),
        (
            lambda: load(Streams(numbered(1, 1)), shard=bk.Shard(0, 2), batches_per_epoch=1),
            ValueError,
            "at least 2 streams",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_ranks_that_get_no_stream_get_one_warning(caplog):
    assert not list(load(Streams(numbered(1, 4)), shard=bk.Shard(1, 2, even=False)))
    assert ["some ranks will stay idle" in message for message in caplog.messages] == [True]


UNEQUAL = [range(100 * n, 100 * n + rows) for n, rows in enumerate([24, 3, 0, 12, 9])]


def spread(rows):
    """How much more often the commonest row of ``UNEQUAL`` came than the rarest, as a share."""
    counts = collections.Counter(rows)
    return 1 - min(counts[row] for row in itertools.chain(*UNEQUAL)) / max(counts.values())


@pytest.mark.parametrize(
    ("world", "lanes", "weights"),
    [(1, 4, [1]), (2, 2, None), (3, 4, None), (5, 8, None), (3, 5, [1])],
)
def test_in_the_long_run_every_row_comes_equally_often(world, lanes, weights, caplog):
    source = Streams([UNEQUAL] if weights else UNEQUAL, lanes=lanes, weights=weights)
    loaders = ranks(world, source, steps=0, batches_per_epoch=600)[1]
    assert spread(values(itertools.chain(*loaders))) < 0.1 and not caplog.records


def test_a_run_that_began_on_one_rank_stays_even_and_resumes_on_several_and_on_one_again():
    source, states, seen = Streams(UNEQUAL, lanes=4), None, []
    for world, steps in ((1, 50), (3, 300), (3, 2), (1, 9), (2, 9)):
        loaders = ranks(world, source, steps=0, batches_per_epoch=999)[0]
        for loader in loaders:
            if states:
                loader.load_state_dict(states)
            seen += values(itertools.islice(loader, steps))
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    assert spread(seen) < 0.1


@pytest.mark.parametrize("sizes", [[6, 6, 6], [0, 1], [0, 0, 0, 0, 0, 3]])
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("transform", [None, Filter(lambda row: True)])
def test_lanes_with_fewer_rows_than_a_batch_run_to_the_end(sizes, world, transform):
    options = {"shard": bk.Shard(0, world), "batches_per_epoch": 60, "transform": transform}
    assert [*map(len, load(Streams(map(range, sizes)), 8, **options))] == [8] * 60


def test_a_program_that_ends_with_its_lanes_open_says_nothing():
    program = """import warnings, batchkit as bk
warnings.showwarning = lambda *_: None  # This keeps the program's globals until the very end.
list(loader := bk.Loader(bk.sources.Streams([range(99)]), 4, batches_per_epoch=2, backend="numpy"))
"""
    assert not subprocess.run(
        [sys.executable, "-c", program], capture_output=True, check=True
    ).stderr


def drawing(generator):
    return (generator.random() for _ in range(40))


def stream_holders():
    shared = np.random.default_rng(0)
    yield [functools.partial(drawing, shared)] * 3
    yield [functools.partial(drawing, random.Random()) for _ in range(3)]
    yield [functools.partial(drawing, np.random.RandomState(n)) for n in range(3)]


@pytest.mark.parametrize("kind", range(3))
def test_held_generators_give_distinct_draws_on_any_workers_and_after_a_resume(kind):
    def loader(**workers):
        streams, noise = [*stream_holders()][kind], random.Random(1)
        return load(
            Streams(streams, lanes=2),
            8,
            transform=lambda row: [row, noise.random()],
            collate_fn=lambda rows: np.append(rows, noise.random()),
            **workers,
        )

    with loader(num_workers=2) as unbroken:
        draws = values(unbroken) + values(unbroken)
    assert len(set(draws)) == len(draws)
    first, resumed = loader(), loader()
    before = values(first) + values(itertools.islice(first, 7))
    resumed.load_state_dict(first.state_dict())
    assert before + values(resumed) == draws


def test_streams_that_shuffle_with_equal_seeds_still_agree_on_their_shares():
    def share(generator, number):
        return generator.sample(range(60), 60)[number::3]

    loader = load(
        Streams([functools.partial(share, random.Random(5), n) for n in range(3)], lanes=1)
    )
    first, second = values(loader), values(loader)
    assert first[:20] == share(random.Random(5), 0)
    assert first != second and sorted(first) == sorted(second) == [*range(60)]


def ranks(world, source=None, steps=3, **options):
    source = source or Streams(numbered(8, 20), lanes=4)
    options = {"batches_per_epoch": 6, **options}
    loaders = [load(source, shard=bk.Shard(rank, world), **options) for rank in range(world)]
    passes = [iter(loader) for loader in loaders]
    for batches in passes:
        list(itertools.islice(batches, steps))
    return loaders, passes, json.loads(json.dumps([loader.state_dict() for loader in loaders]))


def test_states_that_are_not_those_of_all_ranks_at_one_step_are_refused():
    states, later = ranks(2)[2], ranks(2, steps=4)[2]
    other = ranks(2, Streams(numbered(8, 20), lanes=2))[2]
    loader = ranks(4, steps=0)[0][0]
    for given, message in (
        (states[0], r"load_state_dict\(\[state_0"),
        (states[:1], "one state of each rank"),
        (states[:1] * 2, "one state of each rank"),
        ([states[0], later[1]], "differ in 'step'"),
        (other, "order='8 streams in 2 lanes'"),
        ([], "not a loader's state"),
        ('{"version": 2}', r"but a str.\n.*json.loads"),
        ([states[0], None], "not a loader's state"),
        ([states[0], {**states[1], "position": states[0]["position"]}], "its rank's lanes"),
    ):
        with pytest.raises(bk.StateError, match=message):
            loader.load_state_dict(given)


def test_the_state_of_a_single_rank_is_enough_for_several():
    (state,) = ranks(1, steps=4)[2]
    for rank, loader in enumerate(ranks(4, steps=0)[0]):
        loader.load_state_dict(state)
        assert values(loader) == [*range(1000 * rank + 4, 1000 * rank + 12)]


def test_one_ranks_state_leads_the_other_ranks_of_that_world_to_their_step():
    _, passes, states = ranks(2)
    loader = ranks(2, steps=0)[0][1]
    loader.load_state_dict(states[0])
    assert values(loader) == values(passes[1])


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 5}])
def test_other_loaders_take_their_own_state_from_a_list(options):
    source = [{"row": row} for row in range(60)]
    _, passes, states = ranks(2, source, **options)
    for loader, batches in zip(ranks(2, source, steps=0, **options)[0], passes):
        loader.load_state_dict(states)
        assert [*map(everything, loader)] == [*map(everything, batches)]
    loader = ranks(3, source, steps=0, **options)[0][0]
    if not options:
        states[1]["step"] += 1
    with pytest.raises(bk.StateError, match="Streams" if options else "the states differ"):
        loader.load_state_dict(states)
