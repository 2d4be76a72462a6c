"""A batch's ``indices`` are right after ``collate_fn`` and ``batch_transform``, or they raise."""

import pickle

import numpy as np
import pytest

import batchkit as bk

ROWS = [{"i": i} for i in range(6)]
ROUTES = {
    "batches": lambda: {"dataset": ROWS},
    "blocks": lambda: {"dataset": ROWS, "shuffle_window": 1},
    "stream": lambda: {"dataset": iter(ROWS)},
    "lanes": lambda: {"dataset": bk.sources.Streams([ROWS], lanes=1, shuffle=False)},
}
each_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def column(rows):
    return {"i": np.array([row["i"] for row in rows])}


def sorting(rows):
    rows.sort(key=lambda row: -row["i"])
    return column(rows)


@each_route
@pytest.mark.parametrize("workers", [0, 1])
def test_indices_follow_a_sort_in_place(route, workers):
    def noting(batch):
        return {**batch, "seen": batch.indices}

    options = {"collate_fn": sorting, "batch_transform": noting, "index_field": "at"}
    with bk.Loader(**route(), batch_size=4, num_workers=workers, **options) as loader:
        batches = list(loader)
    for batch, rows in zip(batches, ([3, 2, 1, 0], [5, 4]), strict=True):
        assert batch.indices.tolist() == rows
        assert [batch[name].tolist() for name in ("i", "seen", "at")] == [rows] * 3


@each_route
@pytest.mark.parametrize(
    "options",
    [
        {"collate_fn": lambda rows: column(rows[1:])},
        {"collate_fn": lambda rows: column(rows + rows)},
        {"collate_fn": lambda rows: {"i": [row["i"] for row in rows[1:]]}},
        {"collate_fn": lambda rows: {**column(rows[1:]), "x": np.zeros((5, 6))}},
        {"batch_transform": lambda batch: {"i": batch["i"][1:]}},
    ],
)
def test_a_batch_with_another_count_arrives_and_its_indices_raise(route, options):
    loader = bk.Loader(**route(), batch_size=6, **options)
    for batch in (loader.peek(), next(iter(loader))):
        assert len(batch["i"]) != 6
        assert batch.step == 0
        with pytest.raises(bk.CollateError, match=r"another number of rows(.|\n)*Filter"):
            batch.indices  # noqa: B018
        for copy in (pickle.loads(pickle.dumps(batch)), bk.serde.loads(bk.serde.dumps(batch))):
            assert not hasattr(copy, "indices")


def test_rows_that_are_not_known_are_not_given_as_a_field_or_a_pair():
    options = {"collate_fn": lambda rows: column(rows[1:])}
    for batches in (
        iter(bk.Loader(ROWS, 6, index_field="at", **options)),
        bk.Loader(ROWS, 6, **options).indexed(),
    ):
        with pytest.raises(bk.CollateError, match="another number of rows"):
            next(batches)


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: {"x": np.zeros((9, len(rows)))},
        lambda rows: {"x": [np.zeros((9, len(rows))), np.zeros((7, len(rows)))]},
        lambda rows: {"x": np.zeros(20), "lengths": np.ones(len(rows))},
        lambda rows: {"pictures": [np.zeros((3, 2)) for _ in rows]},
        lambda rows: tuple(zip(*[(np.zeros((3, 2)), {"boxes": np.zeros(4)}) for _ in rows])),
        lambda rows: {"x": np.zeros((20, 3)), "edges": np.zeros((2, 9)), "ptr": np.zeros(7)},
        lambda rows: {"graph": object(), "scale": np.array(1.0)},
    ],
)
def test_other_layouts_of_the_same_rows_keep_their_indices(collate):
    assert bk.Loader(ROWS, 6, collate_fn=collate).peek().indices.tolist() == list(range(6))


def test_filler_that_is_sorted_in_among_the_rows_is_not_taken_for_a_row():
    batch = bk.Loader(ROWS, 8, pad_last=True, collate_fn=sorting).peek()
    with pytest.raises(bk.CollateError, match="filler"):
        batch.valid  # noqa: B018
