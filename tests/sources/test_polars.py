"""A polars frame as a source."""

import numpy as np
import pytest

import batchkit as bk
from tests.support import plain

pytestmark = pytest.mark.main_env("polars")


@pytest.fixture
def frame():
    import polars as pl

    return pl.DataFrame(
        [
            pl.Series("x", [1, 2, None], pl.Int16),
            pl.Series("ids", [[1], [], [2, 3]], pl.List(pl.Int32)),
            pl.Series("kind", ["a", "b", "a"], pl.Categorical),
            pl.Series("text", ["é", "", "c"]),
            pl.Series("thing", [range(1), range(2), range(3)], pl.Object),
        ]
    )


def test_a_frame_that_is_only_collated_is_columns(frame):
    fields = {"x": bk.Stack(missing=0), "ids": bk.Pad(-1)}
    (batch,) = bk.Loader(frame, 3, fields=fields, backend="numpy")
    assert plain(batch) == {
        "x": [1, 2, 0],
        "ids": [[1, -1], [-1, -1], [2, 3]],
        "kind": ["a", "b", "a"],
        "text": ["é", "", "c"],
        "thing": [range(1), range(2), range(3)],
    }
    assert (batch["x"].dtype, batch["ids"].dtype) == (np.int16, np.int32)


def test_code_that_sees_the_rows_gets_frames_and_states_serve_both_ways(frame):
    def texts(rows):
        return [row["text"].item() for row in rows]

    state = bk.Loader(frame, 3).state_dict()
    for options in (
        {"transform": lambda row: row["text"].item()},
        {"collate_fn": texts},
        {"fields": {"": texts}},
    ):
        loader = bk.Loader(frame, 3, **options)
        loader.load_state_dict(state)
        assert list(loader) == [["é", "", "c"]]


def test_wide_integers_are_read_and_a_lazy_frame_is_refused(frame):
    import polars as pl

    wide = frame.select(pl.col("x").fill_null(3).cast(pl.Int128))
    assert bk.Loader(wide, 3, backend="numpy").peek()["x"].tolist() == [1, 2, 3]
    with pytest.raises(bk.SourceError, match=r"frame\.collect\(\)"):
        bk.Loader(wide.lazy(), 3)
