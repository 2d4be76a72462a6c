import collections

import numpy as np
import pytest

from batchkit._random._permutation import Permutation, _stable_order


@pytest.mark.parametrize("length", [0, 1, 2, 7, 4096, 4097, 8191, 8192, 65_536, 100_003])
def test_every_row_has_one_position(length):
    order = Permutation(length, 0, 0)
    rows = order(np.arange(length))
    assert (np.sort(rows) == np.arange(length)).all()
    assert (order(np.arange(length)[length // 2 :: 3]) == rows[length // 2 :: 3]).all()


def test_all_orders_of_a_few_rows_are_about_equally_likely():
    counts = collections.Counter(tuple(Permutation(4, seed)(np.arange(4))) for seed in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50


@pytest.mark.parametrize("length", [5000, 10**6, 10**10, 2**63 - 1])
def test_neighbouring_positions_give_unrelated_rows(length):
    rows = Permutation(length, 3, 1)(np.arange(5000))
    tenths = (rows / length * 10).astype(int)
    for digits in (tenths, rows % 10):
        pairs = np.bincount(digits[:-1:2] * 10 + digits[1::2], minlength=100)
        assert ((pairs - 25) ** 2 / 25).sum() < 150


def test_the_order_never_changes():
    assert Permutation(10, 0, 0)(np.arange(10)).tolist() == [0, 2, 1, 6, 8, 7, 5, 9, 3, 4]
    assert Permutation(10**10, 1, 2)(np.array([0, 10**10 - 1])).tolist() == [7672070191, 824902161]
    assert Permutation(10**6, 1, 2)(np.array([0, 10**6 - 1])).tolist() == [920256, 135607]


@pytest.mark.parametrize("values", [50, 2**63])
def test_rows_of_equal_rank_keep_their_order_whatever_the_machine_sorts_with(values):
    ranks = np.random.default_rng(0).integers(values, size=3000, dtype=np.uint64)
    assert _stable_order(ranks).tolist() == sorted(range(3000), key=ranks.item)
