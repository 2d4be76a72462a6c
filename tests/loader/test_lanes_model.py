"""Random loaders over Streams, against a model in plain Python and against themselves."""

import collections
import itertools
import json
import random

import pytest

import batchkit as bk
from batchkit.sources import Streams
from batchkit.transforms import Filter, FlatMap
from tests.support import everything


def fragile(row):
    if row % 41 == 7:
        raise ValueError("bad")
    return row


def drawn(row):
    return {"row": row, "draw": int(bk.rng().integers(1000)), "global": random.randrange(1000)}


# Each is a transform, and the values that it makes of a row.
TRANSFORMS = [
    (None, lambda row: [row]),
    (None, lambda row: [row]),
    (Filter(lambda row: row % 3), lambda row: [row] * bool(row % 3)),
    (Filter(lambda row: row % 1000 < 4), lambda row: [row] * (row % 1000 < 4)),
    (FlatMap(lambda row: [row] * (row % 4)), lambda row: [row] * (row % 4)),
    (fragile, lambda row: [row] * (row % 41 != 7)),
]


class Case:
    def __init__(self, seed, **fixed):
        self.draw = draw = random.Random(seed)
        sizes = [draw.choice([0, 1, 5, 32, 33, 64, 90]) for _ in range(draw.randint(4, 9))]
        self.streams = [
            range(1000 * n, 1000 * n + size + 4 * (n < 4)) for n, size in enumerate(sizes)
        ]
        self.transform, self.makes = draw.choice(TRANSFORMS)
        self.split = {"lanes": draw.choice([1, 2, 3, 4, 12]), "shuffle": draw.random() < 0.5}
        self.options = {
            "batch_size": draw.choice([1, 3, 8, 32, 50]),
            "shuffle_window": draw.choice([None, None, 5, 32, 70]),
            "batches_per_epoch": draw.choice([None, None, 7, 40]),
            "seed": seed,
            "max_errors": 1000,
            **draw.choice([{}, {}, {"drop_last": True}, {"pad_last": True}]),
        }
        if self.options["batches_per_epoch"] and self.split["lanes"] < 5 and draw.random() < 0.5:
            self.split["weights"] = [3, 1]
        for name, value in fixed.items():
            (self.split if name in ("lanes", "shuffle", "weights") else self.options)[name] = value

    def source(self):
        other = [range(100_000 + 1000 * n, 100_003 + 1001 * n) for n in range(4)]
        mixed = self.split.get("weights")
        return Streams([self.streams, other] if mixed else self.streams, **self.split)

    def loader(self, **more):
        options = {"transform": self.transform, "backend": "numpy", **self.options, **more}
        return bk.Loader(self.source(), **options)

    def values(self, streams):
        return [value for stream in streams for row in stream for value in self.makes(row)]


def real(batches):
    return [row for batch in batches for row in batch.tolist()]


def stored(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("seed", range(30))
def test_each_lane_gives_its_streams_in_order_and_the_lanes_take_turns(seed):
    plain = {"shuffle": False, "weights": None, "shuffle_window": None, "batches_per_epoch": None}
    case = Case(seed, **plain)
    size, lanes = case.options["batch_size"], case.split["lanes"]
    by_lane = []
    for lane in range(lanes):
        values = case.values(case.streams[lane::lanes])
        batches = [values[at : at + size] for at in range(0, len(values), size)]
        if case.options.get("drop_last"):
            batches = [batch for batch in batches if len(batch) == size]
        if case.options.get("pad_last"):
            batches = [batch + batch[-1:] * (size - len(batch)) for batch in batches]
        by_lane.append(batches)
    wanted = [batch for turn in itertools.zip_longest(*by_lane) for batch in turn if batch]
    assert [batch.tolist() for batch in case.loader()] == wanted


@pytest.mark.parametrize("seed", range(100, 160))
def test_a_resume_a_replay_and_a_look_give_the_batches_of_an_unbroken_run(seed):
    case = Case(seed)
    more = {
        "transform": drawn if case.transform is None else case.transform + bk.transforms.Map(drawn)
    }
    more = more if seed % 2 else {}
    if not seed % 3 and case.split["lanes"] > 1:
        more["shard"] = bk.Shard(1, 2, even=False)
    loader, batches, states = case.loader(**more), [], []
    if "transform" not in more:
        loader = case.loader(**(more := {**more, "batch_transform": lambda rows: {"row": rows}}))
    for _ in range(2):
        for batch in loader:
            batches.append(everything(batch))
            states.append(stored(loader.state_dict()))
    for at in case.draw.sample(range(len(batches)), min(3, len(batches))):
        resumed = case.loader(**more)
        resumed.load_state_dict(states[at])
        rest = batches[at + 1 :]
        if rest:
            assert everything(resumed.peek()) == rest[0]
        again = itertools.chain.from_iterable([resumed] * 2)
        for wanted, state in zip(rest, states[at + 1 :]):
            assert everything(next(again)) == wanted
            assert stored(resumed.state_dict())["position"] == state["position"]
        assert everything(loader.replay(*batches[at][-2:])) == batches[at]
        assert everything(case.loader(**more).replay(*batches[at][-2:])) == batches[at]


@pytest.mark.parametrize("seed", range(200, 212))
def test_workers_change_no_batch_and_no_state(seed):
    case = Case(seed)
    pool = [{"num_workers": 3}, {"num_workers": 2, "pool": bk.Threads()}, {"num_workers": "auto"}]

    def run(**workers):
        with case.loader(**workers) as loader:
            passes = (pair for _ in range(2) for pair in loader.indexed())
            return [(rows.tolist(), x.tolist(), loader.state_dict()) for rows, x in passes]

    assert run(**pool[seed % 3]) == run()


@pytest.mark.parametrize("seed", range(300, 340))
def test_an_epoch_has_every_sample_once_through_changes_of_world_size_and_batch_size(seed):
    case = Case(
        seed, lanes=4, weights=None, batches_per_epoch=None, drop_last=False, pad_last=False
    )
    seen, states = [], None
    for steps in (case.draw.randint(0, 4), case.draw.randint(1, 4), None):
        world, size, saved = case.draw.randint(1, 4), case.draw.choice([2, 7, 32]), []
        for rank in range(world):
            loader = case.loader(shard=bk.Shard(rank, world, even=False), batch_size=size)
            if states:
                loader.load_state_dict(states)
            loader.set_epoch(3)
            seen += real(itertools.islice(loader, steps))
            saved.append(stored(loader.state_dict()))
        states = case.draw.sample(saved, world)
    assert collections.Counter(seen) == collections.Counter(case.values(case.streams))


@pytest.mark.parametrize("seed", range(400, 420))
def test_an_endless_lane_goes_on_with_its_own_batches_on_another_world_size(seed):
    case = Case(seed, lanes=4, weights=[2, 1], batches_per_epoch=6)

    def run(world, epochs, states=None):
        ranks = [case.loader(shard=bk.Shard(rank, world)) for rank in range(world)]
        for loader in ranks if states else ():
            loader.load_state_dict(states)
        batches = [x.tolist() for loader in ranks for _ in range(epochs) for x in loader]
        return batches, [stored(loader.state_dict()) for loader in ranks]

    before, states = run(2, 2)
    after, _ = run(4, 1, states)
    assert sorted(before + after) == sorted(run(1, 8)[0])
