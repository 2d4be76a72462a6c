"""Reading a dataset's rows for a state leaves no trace in it, and tells plain objects apart."""

import functools
import itertools

import numpy as np
import pytest

import batchkit as bk


class Counting:
    def __init__(self, by_iterator):
        self.rows, self.count = iter(range(40)) if by_iterator else None, -1

    def __len__(self):
        return 40

    def __getitem__(self, row):
        self.count += 1
        return self.count if self.rows is None else next(self.rows)


@pytest.mark.parametrize("by_iterator", [False, True])
def test_a_state_takes_no_row_from_a_dataset_that_keeps_its_own_place(by_iterator):
    loader, rows = bk.Loader(Counting(by_iterator), 4), []
    for batch in loader:
        rows += batch.tolist()
        loader.state_dict()
    assert rows == list(range(40))


def test_what_a_state_would_open_on_first_use_stays_unopened():
    class Lazy(Counting):
        labels = functools.cached_property(lambda self: np.zeros(40))

        def __getitem__(self, row):
            return self.labels[row]

    with bk.Loader(dataset := Lazy(False), 4, num_workers=1) as loader:
        next(iter(loader))
        assert isinstance(loader.state_dict()["source"], list)
        assert "labels" not in vars(dataset)
        dataset.labels[:] = 1
        assert sum(batch.sum() for batch in loader) == 40


class Graph:
    def __init__(self, number):
        self.x = np.full(3, number)


class Graphs:
    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, row):
        return Graph(self.numbers[row])


@pytest.mark.parametrize("make", [Graphs, lambda numbers: list(map(Graph, numbers))])
def test_a_resume_on_plain_objects_in_another_order_is_refused(make):
    first, same, other = (
        bk.Loader(make(numbers), 4, transform=vars)
        for numbers in (range(16), range(16), range(15, -1, -1))
    )
    list(itertools.islice(first, 2))
    same.load_state_dict(first.state_dict())
    with pytest.raises(bk.StateError):
        other.load_state_dict(first.state_dict())
