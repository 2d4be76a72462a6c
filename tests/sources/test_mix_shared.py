"""A Mix inside a user's dataset gives the same rows whether or not another loader reads it."""

import pytest

import batchkit as bk
from batchkit.sources import Mix, Subset
from tests.support import Around


class Telling(Around):
    def set_epoch(self, epoch):
        self.mix.set_epoch(epoch)


def epochs(kind, other=None, *, by_hand=False, **options):
    """The rows of two epochs, and of the ``other`` loader's passes between their batches."""
    mix = Mix([range(6), range(100, 112)], [1, 1])
    rows, others = [], []
    with bk.Loader(kind(mix), 4, **options) as loader:
        beside = bk.Loader(other(mix), 6, seed=7) if other else []
        for epoch in range(2):
            others += [batch.tolist() for batch in beside]
            if by_hand:
                mix.set_epoch(epoch + 3)
            for batch in loader:
                rows += batch.tolist()
                others += [batch.tolist() for batch in beside]
    return rows, others


@pytest.mark.parametrize(("kind", "by_hand"), [(Around, False), (Around, True), (Telling, False)])
@pytest.mark.parametrize("other", [lambda mix: mix, lambda mix: Subset(mix, range(9))])
def test_neither_loader_changes_the_others_rows(kind, by_hand, other):
    rows, others = epochs(kind, other, by_hand=by_hand)
    assert rows == epochs(kind, by_hand=by_hand)[0]
    alone = bk.Loader(other(Mix([range(6), range(100, 112)], [1, 1])), 6, seed=7)
    assert others == [batch.tolist() for _ in range(14) for batch in alone]


@pytest.mark.parametrize("kind", [Around, Telling])
@pytest.mark.parametrize("pool", [bk.Processes(), bk.Threads()])
def test_workers_give_those_rows_too(kind, pool):
    assert epochs(kind, lambda mix: mix, num_workers=2, pool=pool)[0] == epochs(kind)[0]
