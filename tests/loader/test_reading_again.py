"""Whatever is read twice is checked, and no more is made twice than has to be."""

import json
import os
import random
import signal
import tracemalloc
from collections.abc import Mapping

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Interleave
from tests.support import Rows, Stream, everything


class Reshuffling:
    """Shuffles with a generator of its own, as webdataset does."""

    def __iter__(self):
        rows = [{"id": i, "picture": object()} for i in range(320)]
        random.SystemRandom().shuffle(rows)
        return iter(rows)


def only_id(row):
    return {"id": row["id"]}


def state_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("source", [Reshuffling(), Interleave([Reshuffling(), range(0)])])
def test_a_stream_that_comes_back_in_another_order_is_refused(source):
    loader, resumed = (bk.Loader(source, 16, transform=only_id) for _ in range(2))
    state = state_after(loader, 8)
    loader.set_epoch(0)
    assert len(list(loader)) == 20  # From the start, no row is skipped.
    resumed.load_state_dict(state)
    batches = iter(resumed)
    for again in (batches.__next__, batches.__next__, lambda: loader.replay(0, 9)):
        with pytest.raises(bk.StateError, match="rows would be lost or repeated"):
            again()


def test_a_stream_with_noise_resumes_as_its_error_advises():
    class Noisy:
        def __init__(self, generator):
            self.generator = generator

        def __iter__(self):
            return ({"id": row, "noise": self.generator().random()} for row in range(100))

    def rest(generator, **edits):
        resumed = bk.Loader(Noisy(generator), 10)
        resumed.load_state_dict(state_after(bk.Loader(Noisy(generator), 10), 4) | edits)
        return np.concatenate([batch["id"] for batch in resumed]).tolist()

    with pytest.raises(bk.StateError, match=r"bk.rng\(\).*state\['source'\] = None"):
        rest(np.random.default_rng)
    assert rest(np.random.default_rng, source=None) == rest(bk.rng) == list(range(40, 100))


def test_a_released_state_has_no_digest_and_still_loads(caplog):
    state = state_after(bk.Loader(Stream(range(320)), 16), 8)
    assert 0 < len(state.pop("digest")) <= 8
    resumed = bk.Loader(Stream(range(320)), 16)
    resumed.load_state_dict(state)
    assert np.concatenate(list(resumed)).tolist() == list(range(128, 320)) and not caplog.text


def test_a_new_worker_checks_the_rows_that_it_skips():
    with bk.Loader(
        Interleave([Reshuffling()]), 16, transform=only_id, num_workers=1, prefetch_factor=1
    ) as loader:
        batches = iter(loader)
        next(batches)
        os.kill(loader.worker_pids[0], signal.SIGKILL)
        with pytest.raises(bk.StateError, match="stream 0 of the Interleave"):
            list(batches)


@pytest.mark.parametrize("wrap", [Stream, lambda rows: Interleave([rows, rows[:9], rows])])
def test_a_state_is_the_same_however_far_the_workers_are_ahead(wrap):
    def states(**more):
        with bk.Loader(wrap(range(1, 700)), 20, transform=abs, **more) as loader:
            return [loader.state_dict() for _ in loader]

    assert states() == states(num_workers=2)


@pytest.mark.parametrize("wrap", [Stream, lambda rows: Interleave([rows])])
def test_a_stream_that_ends_before_the_saved_position_is_an_error(wrap):
    resumed = bk.Loader(wrap(range(50)), 10)
    resumed.load_state_dict(state_after(bk.Loader(wrap(range(100)), 10), 8))
    with pytest.raises(bk.StateError, match="ended after 50 rows"):
        list(resumed)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    ("lengths", "at_once"), [([2000] * 3, 3), ([20] * 300, 4), ([10, 4000, 200, 1800], 2)]
)
def test_a_resumed_interleave_transforms_little_again(lengths, at_once, window):
    seen = []

    def note(row):
        seen.append(row)
        return {"row": row, "noise": bk.rng().random() + random.random()}

    def make(**more):
        source = Interleave([range(length) for length in lengths], at_once=at_once)
        return bk.Loader(source, 100, transform=note, shuffle_window=window, **more)

    rest = list(map(everything, make()))[50:]
    state = state_after(make(), 50)
    for more in ({}, {"num_workers": 2}):
        seen.clear()
        with make(**more) as resumed:
            resumed.load_state_dict(state)
            assert list(map(everything, resumed)) == rest
        assert len(seen) - (sum(lengths) - 5000) <= 32 * (at_once + 1) + (window or 0)


def test_an_interleave_of_many_short_streams_takes_no_more_memory_as_it_goes():
    streams = [lambda: (np.zeros(5000) for _ in range(3))] * 1200
    held = []
    tracemalloc.start()
    try:
        for _ in bk.Loader(Interleave(streams, at_once=4), 10):
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held[-100:]) < max(held[100:200]) + 500_000


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"epoch": 10**5000}, "'epoch'"),
        ({"epoch": 10**9, "position": None}, "'epoch' is 1000000000"),
        ({"seed": 10**5000}, "seed=a huge int"),
        ({"version": 10**5000}, "version a huge int"),
        ({"position": [0, 10**5000, 0, 0, 0]}, "'position'"),
        ({"digest": [[0, -1, "a"]]}, "'digest'"),
        ({"digest": 5}, "digest is malformed"),
    ],
)
def test_an_absurd_state_is_refused_at_once_with_its_key(change, named):
    loader = bk.Loader(Stream(range(100)), 10, batches_per_epoch=4)
    with pytest.raises(bk.StateError, match=named):
        loader.load_state_dict({**state_after(loader, 2), **change})


@pytest.mark.parametrize("of_batches", [False, True])
def test_a_sampler_follows_the_loop_that_steers_it(of_batches):
    wanted = [0]

    def steered():
        while True:
            yield [wanted[0]] * 8 if of_batches else wanted[0]

    options = (
        {"batch_sampler": steered()} if of_batches else {"sampler": steered(), "batch_size": 8}
    )
    for step, batch in zip(range(30), bk.Loader(Rows(30), **options)):
        assert step < 4 or batch.indices.min() > step - 3
        wanted[0] = step + 1


def test_an_iterator_that_starts_over_in_its_iter_gives_each_row_once():
    class Restarting:
        def __iter__(self):
            self.rows = iter(range(2000))
            return self

        def __next__(self):
            return next(self.rows)

    for loader in (bk.Loader(Restarting(), 50), bk.Loader(range(2000), 50, sampler=Restarting())):
        for _ in range(2):
            assert np.concatenate(list(loader)).tolist() == list(range(2000))


def test_a_sampler_of_pairs_gets_an_error_that_shows_a_way():
    with pytest.raises(bk.SourceError, match=r"not \(0, 224\)(.|\n)*dataset\[keys\[i\]\]"):
        list(bk.Loader(Rows(4), 2, sampler=[(0, 224), (1, 224)]))


def test_the_check_does_not_load_a_field_that_the_transform_leaves_alone():
    class Lazy(Mapping):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(["id", "video"])

        def __getitem__(self, key):
            if key == "video":
                raise OSError("no decoder")
            return 7

    (batch,) = bk.Loader(iter([Lazy()] * 3), 3, transform=only_id)
    assert batch["id"].tolist() == [7] * 3
