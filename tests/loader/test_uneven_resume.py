"""Ranks that take different numbers of steps resume into one epoch."""

import pytest

import batchkit as bk
from batchkit.sources import Interleave, Streams
from batchkit.transforms import Filter
from tests.support import Stream

ROUTES = {
    "window": lambda: {"dataset": range(9), "shuffle_window": 4},
    "filter": lambda: {"dataset": range(9), "transform": Filter(lambda row: row not in (1, 3, 5))},
    "stream": lambda: {"dataset": Stream(range(9))},
    "interleave": lambda: {"dataset": Interleave([range(5), range(5, 9)])},
    "lanes": lambda: {"dataset": Streams([range(6), range(6, 9)], lanes=2, shuffle=False)},
}
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def make(route, rank, state=None):
    loader = bk.Loader(**route(), batch_size=2, shard=bk.Shard(rank, 2, even=False))
    if state:
        loader.load_state_dict(state)
    return loader


def steps(batches):
    return [batch.tolist() for batch in batches]


@each_route
@pytest.mark.parametrize("rank", [0, 1])
def test_a_state_from_within_the_loop_gives_the_rest_of_its_epoch_and_no_more(route, rank):
    loader = make(route, rank)
    batches, states = zip(*[(batch, loader.state_dict()) for batch in loader])
    following = steps(loader)
    for taken, state in enumerate(states, 1):
        resumed = make(route, rank, state)
        assert resumed.peek().tolist() == [*steps(batches[taken:]), *following][0]
        assert steps(resumed) == steps(batches[taken:])
        assert steps(resumed) == following


@each_route
@pytest.mark.parametrize("rank", [0, 1])
def test_a_state_from_after_the_loop_gives_the_next_epoch(route, rank):
    loader = make(route, rank)
    list(loader)
    assert steps(make(route, rank, loader.state_dict())) == steps(loader)
