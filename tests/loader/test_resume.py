"""state_dict, load_state_dict and replay."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import FlatMap
from tests.support import Rows, Stream, everything, indices


def noisy(row):
    return {"i": row, "own": bk.rng().random(), "global": np.random.rand()}


def twice(row):
    return [noisy(row), noisy(row)]


KINDS = {
    "shuffled": (Rows(23, noisy), {"shuffle": True}),
    "dropping": (Rows(23, noisy), {"shuffle": True, "drop_last": True}),
    "sampler": (Rows(23, noisy), {"sampler": range(22, 2, -1)}),
    "batch sampler": (Rows(9, noisy), {"batch_size": 1, "batch_sampler": [[1], [5, 2], [0, 3, 4]]}),
    "cycled": (Rows(7, noisy), {"shuffle": True, "batches_per_epoch": 3}),
    "stream": (Stream(range(40)), {"transform": noisy}),
    "window": (range(40), {"transform": FlatMap(twice), "shuffle_window": 27, "batch_size": 9}),
    "cycled stream": (
        Stream(range(9)),
        {"transform": FlatMap(twice), "shuffle_window": 5, "batches_per_epoch": 3},
    ),
    "interleave": (bk.sources.Interleave([range(35), range(5)]), {"transform": noisy}),
}


def make(kind, **more):
    source, options = KINDS[kind]
    return bk.Loader(source, **{"batch_size": 4, **options, **more})


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def endless(loader):
    while True:
        yield from loader


def take(batches, count):
    return [everything(batch) for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_at_any_step_goes_on_as_if_unbroken(kind):
    expected = take(endless(make(kind)), 35)
    loader = make(kind)
    batches = endless(loader)
    for done in range(23):
        resumed = make(kind)
        resumed.load_state_dict(saved(loader))
        assert resumed.state_dict() == loader.state_dict()
        assert take(endless(resumed), 12) == expected[done : done + 12]
        next(batches)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_at_an_epochs_end_resumes_into_the_full_next_epoch(kind):
    loader = make(kind)
    for _ in loader:
        on_last = saved(loader)
    after_last = saved(loader)
    expected = take(loader, None)
    for state in (on_last, after_last):
        resumed = make(kind)
        resumed.load_state_dict(state)
        assert take(resumed, None) == expected
        resumed.load_state_dict(state)
        resumed.set_epoch(0)
        assert list(resumed) == []
        assert take(resumed, None) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_replay_is_exact_and_does_not_move_the_loader(kind, workers):
    expected = take(endless(make(kind)), 14)
    loader = make(kind, **workers)
    for wanted, other, batch in zip(expected, expected[::-1], endless(loader)):
        state = loader.state_dict()
        assert everything(batch) == everything(loader.replay(*wanted[3:])) == wanted
        assert everything(loader.replay(*other[3:])) == other
        assert loader.state_dict() == state
    with pytest.raises(bk.StateError, match="no batch at step 99"):
        loader.replay(0, 99)


def test_set_epoch_keeps_the_position_in_the_loaded_epoch_only():
    loader = make("shuffled")
    loader.set_epoch(1)
    expected = take(loader, None)
    loader.set_epoch(1)
    take(loader, 2)
    state = saved(loader)
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert take(loader, None) == expected[2:]
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert [batch.step for batch in loader] == list(range(6))


def test_a_resume_reads_no_earlier_row():
    read = []
    source = Rows(1000, lambda i: read.append(i) or {"i": i})
    loader, resumed = (bk.Loader(source, shuffle=True) for _ in range(2))
    before = indices(itertools.islice(loader, 900))
    resumed.load_state_dict(saved(loader))
    assert len(set(read[900:])) <= 8  # Those that tell the source from another.
    read.clear()
    assert len(indices(resumed)) == len(read) == 100
    assert sorted(read + np.ravel(before).tolist()) == list(range(1000))


def draws(batches):
    return [
        (row, own)
        for batch in batches
        for row, own, valid in zip(batch.indices.tolist(), batch["own"].tolist(), batch.valid)
        if valid
    ]


@pytest.mark.parametrize("kind", ["shuffled", "sampler"])
@pytest.mark.backend("torch")
def test_a_resume_may_change_workers_backend_batch_size_and_world_size(kind):
    before = [make(kind, batch_size=2, shard=bk.Shard(rank, 2)) for rank in range(2)]
    seen = [pair for loader in before for pair in draws(itertools.islice(loader, 2))]
    assert before[0].state_dict() == before[1].state_dict()
    for rank in range(3):
        after = make(kind, batch_size=3, shard=bk.Shard(rank, 3), num_workers=1, backend="torch")
        after.load_state_dict(saved(before[0]))
        assert len(after) == 4
        batches = list(after)
        assert [batch.step for batch in batches] == [2, 3]
        seen += draws(batches)
    assert sorted(seen) == sorted(draws(make(kind)))
    again = make(kind, batch_size=3, shard=bk.Shard(2, 3))
    again.load_state_dict(saved(after))
    assert everything(again.replay(0, 2)) == everything(batches[0])
    with pytest.raises(bk.StateError, match="before the batch size or world size changed"):
        again.replay(0, 1)


@pytest.mark.parametrize("kind", ["cycled", "cycled stream"])
@pytest.mark.parametrize("done", [2, 3, 4])
def test_a_cycled_source_resumes_with_another_batch_size_and_epoch_length(kind, done):
    expected = draws(itertools.islice(endless(make(kind)), 20))
    loader, resumed = make(kind), make(kind, batch_size=3, batches_per_epoch=2)
    seen = draws(itertools.islice(endless(loader), done))
    resumed.load_state_dict(saved(loader))
    seen += draws(itertools.islice(endless(resumed), 9))
    assert seen == expected[: len(seen)]


def test_a_batch_sampler_of_another_size_resumes_at_the_same_row():
    loader = bk.Loader(Rows(8), batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]])
    next(iter(loader))
    resumed = bk.Loader(Rows(8), batch_sampler=[[0, 1, 2], [3, 4, 5], [6, 7]])
    resumed.load_state_dict(saved(loader))
    assert indices(resumed) == [[2], [3, 4, 5], [6, 7]]


def test_a_fresh_generator_resumes():
    loader, resumed = (bk.Loader(({"i": i} for i in range(80)), 30) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(saved(loader))
    assert indices(resumed) == [list(range(30, 60)), list(range(60, 80))]


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (list(range(11)), {}, "rows=10"),
        (list(range(1, 11)), {}, "source="),
        (Rows(10), {}, "source="),
        (list(range(10)), {"seed": 1}, "seed=0"),
        (list(range(10)), {"shuffle": True}, "order="),
        (list(range(10)), {"shuffle_window": 3}, "shuffle_window=None"),
        (list(range(10)), {"batches_per_epoch": 3}, "batches_per_epoch"),
    ],
)
def test_a_state_of_another_source_or_order_is_refused(source, options, words):
    with pytest.raises(bk.StateError, match=words):
        bk.Loader(source, **options).load_state_dict(saved(bk.Loader(list(range(10)))))


def test_columns_are_told_apart_by_their_values_unless_the_user_says_otherwise():
    state = saved(bk.Loader({"x": np.arange(9)}))
    bk.Loader({"x": np.arange(9)}).load_state_dict(state)
    other = bk.Loader({"x": -np.arange(9)})
    with pytest.raises(bk.StateError, match=r"state\['source'\] = None"):
        other.load_state_dict(state)
    other.load_state_dict({**state, "source": None})


def test_blocks_need_the_same_world_size_and_with_other_steps_their_own_rank():
    state = saved(make("cycled stream", shard=bk.Shard(0, 2)))
    for shard, given in [(bk.Shard(0, 3), state), (bk.Shard(1, 2), {**state, "steps": [1, 2, 9]})]:
        with pytest.raises(bk.StateError, match="each rank needs its own state"):
            make("cycled stream", shard=shard).load_state_dict(given)


@pytest.mark.parametrize("steps", range(8))
def test_blocks_that_cycle_resume_from_another_ranks_state(steps):
    def load(rank):
        return bk.Loader(
            range(23), 2, shuffle_window=5, batches_per_epoch=3, shard=bk.Shard(rank, 2)
        )

    def take(loader, count):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return [batch.tolist() for batch in itertools.islice(batches, count)]

    first, second, third = load(0), load(1), load(1)
    take(first, steps)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    assert take(second, 5) == take(third, 5) == take(load(1), steps + 5)[steps:]


@pytest.mark.parametrize("kind", ["shuffled", "window"])
def test_a_damaged_state_is_refused_and_leaves_the_loader_as_it_was(kind):
    loader = make(kind)
    next(iter(loader))
    state = saved(loader)
    damaged = [None, [], {}, {**state, "version": 4}]
    damaged += [{k: v for k, v in state.items() if k != key} for key in state]
    for key in ("epoch", "step", "position", "finished", "skipped", "origin", "steps"):
        damaged += [{**state, key: value} for value in (-1, "1", 1.5, [1], 10**30)]
    for wrong in [*damaged, {**state, "position": None}]:
        with pytest.raises(bk.StateError):
            loader.load_state_dict(wrong)
    assert loader.state_dict() == state


@pytest.mark.parametrize("source", [range(20), Stream(range(20))])
def test_no_state_makes_an_epoch_endless(source):
    loader = bk.Loader(source, 3, batches_per_epoch=4)
    next(iter(loader))
    state = loader.state_dict()
    for wrong in {"step": 5}, {"steps": [3, 1, "4"]}, {"shard": [5, 1]}:
        with pytest.raises(bk.StateError):
            loader.load_state_dict(state | wrong)
    loader.load_state_dict(
        state | {"step": 4, "position": 12 if state["rows"] else state["position"]}
    )
    assert len(list(itertools.islice(loader, 9))) == 4


def test_a_stored_state_of_version_1_resumes_with_the_same_rows():
    loader = bk.Loader(range(10_000), 3, shuffle=True, seed=7)
    loader.load_state_dict(
        {
            "version": 1,
            "epoch": 2,
            "step": 1,
            "position": 3,
            "finished": False,
            "opening": None,
            "sampler_ranks": None,
            "skipped": 0,
            "steps": [3, 1, None],
            "origin": None,
            "rows": 10000,
            "source": "ea81df72b898361c",
            "seed": 7,
            "order": "shuffled",
            "shuffle_window": None,
            "cycles": False,
            "tasks": "batches",
            "shard": None,
        }
    )
    assert next(iter(loader)).tolist() == [4628, 6402, 6959]


@pytest.mark.parametrize("kind", ["cycled", "cycled stream"])
def test_a_state_saved_after_set_epoch_resumes_at_the_same_row_with_other_steps(kind):
    expected = draws(itertools.islice(endless(make(kind)), 6))
    loader, resumed = make(kind), make(kind, batch_size=3, batches_per_epoch=4)
    list(loader)
    loader.set_epoch(1)
    resumed.load_state_dict(saved(loader))
    assert draws(resumed) == expected[12:]


def test_an_epoch_that_blocks_have_not_reached_needs_the_same_steps():
    loader = make("cycled stream")
    loader.set_epoch(2)
    with pytest.raises(bk.StateError, match="only the same batch size"):
        make("cycled stream", batch_size=3).load_state_dict(saved(loader))


def test_a_look_at_the_first_batch_does_not_lose_the_loaded_position():
    loader, resumed = make("shuffled"), make("shuffled")
    batches = iter(loader)
    take(batches, 2)
    resumed.load_state_dict(saved(loader))
    next(iter(resumed))
    resumed.set_epoch(0)
    assert take(resumed, None) == take(batches, None)
    resumed.set_epoch(0)
    assert len(list(resumed)) == 6


def test_an_epoch_from_before_a_change_of_batch_size_is_not_replayed():
    loader, resumed = make("shuffled"), make("shuffled", batch_size=5)
    loader.set_epoch(1)
    resumed.load_state_dict(saved(loader))
    with pytest.raises(bk.StateError, match="before the batch size"):
        resumed.replay(0, 1)


@pytest.mark.backend("torch")
def test_a_torch_sampler_with_a_generator_resumes_and_replays():
    import torch

    def sampler():
        return torch.utils.data.RandomSampler(range(50), generator=torch.Generator().manual_seed(1))

    loader, resumed = (bk.Loader(Rows(50), 5, sampler=sampler()) for _ in range(2))
    first = indices(loader)
    assert np.ravel(first).tolist() == list(sampler())
    batches = iter(loader)
    take(batches, 3)
    resumed.load_state_dict(saved(loader))
    assert resumed.replay(0, 4).indices.tolist() == first[4]
    assert indices(resumed) == indices(batches) != first[3:]


class Wilful:
    def __init__(self):
        self.passes = itertools.count()

    def __iter__(self):
        return iter(np.random.default_rng(next(self.passes)).permutation(50))


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 2}])
def test_a_sampler_with_state_of_its_own_is_found_out_on_resume(options):
    loader, resumed = (bk.Loader(Rows(50), 5, sampler=Wilful(), **options) for _ in range(2))
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(saved(loader))
    with pytest.raises(bk.StateError, match="another order for epoch 1"):
        list(resumed)


def test_a_recent_step_replays_without_running_the_sampler():
    loader = bk.Loader(Rows(50), 5, sampler=Wilful())
    batches = [(batch, loader.replay(0, batch.step)) for batch in loader]
    assert all(everything(batch) == everything(again) for batch, again in batches)
    assert sorted(np.ravel([batch.indices for batch, _ in batches])) == list(range(50))


@pytest.mark.backend("torch")
def test_a_distributed_samplers_state_fits_every_rank_but_no_other_world_size():
    from torch.utils.data import DistributedSampler

    def rank(number, world):
        return bk.Loader(Rows(24), 2, sampler=DistributedSampler(range(24), world, number))

    loader, other = rank(0, 2), rank(1, 2)
    next(iter(loader))
    other.load_state_dict(saved(loader))
    assert indices(other) == indices(rank(1, 2))[1:]
    with pytest.raises(bk.StateError, match="sampler_ranks=2"):
        rank(0, 4).load_state_dict(saved(loader))


@pytest.mark.main_env
def test_other_rows_in_the_same_kind_of_source_are_refused():
    import datasets
    from torch.utils.data import ConcatDataset, Subset

    Row = dataclasses.make_dataclass("Row", ["x"])
    for kind in (
        lambda order: [Row(row) for row in order],
        lambda order: Subset(Rows(9), order),
        lambda order: ConcatDataset([Rows(2), order]),
        datasets.Dataset.from_dict({"x": range(9)}).select,
    ):
        state = saved(bk.Loader(kind([1, 2, 3])))
        bk.Loader(kind([1, 2, 3])).load_state_dict(state)
        with pytest.raises(bk.StateError, match="source="):
            bk.Loader(kind([3, 2, 1])).load_state_dict(state)
