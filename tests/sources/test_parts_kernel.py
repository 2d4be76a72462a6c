"""The compiled ways to rows that lie in parts, against those in Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchkit.sources import _parts

LENGTHS = st.lists(st.integers(0, 4), min_size=1, max_size=9)


@given(LENGTHS, st.lists(st.integers(-2, 40)))
def test_rows_are_located_as_numpy_locates_them(lengths, rows):
    starts, rows = np.cumsum([0, *lengths]), np.array(rows, np.int64)[::-1]
    found, wanted = _parts.locate(starts, rows), _parts.locate_with_numpy(starts, rows)
    assert np.array_equal(found, wanted)


@pytest.mark.parametrize("pick", [_parts.pick, _parts.pick_by_python])
def test_only_lists_tuples_and_ranges_are_picked_from(pick):
    parts = [["a", "b"], ("c",), range(5, 9), {0: "d"}]
    assert pick(parts, np.array([2, 0, 1, 0]), np.array([3, 1, 0, 0])) == [8, "b", "c", "a"]
    assert pick(parts, None, np.array([1, 1])) == ["b", "b"]
    assert pick(parts, np.array([0, 3]), np.array([0, 0])) is None
    for which, row in (0, 2), (4, 0), (2, 2**62):
        with pytest.raises(IndexError):
            pick(parts, np.array([which]), np.array([row]))


@pytest.mark.parametrize("existing", [_parts.existing, _parts.existing_with_numpy])
def test_only_plain_numbers_of_rows_count_as_existing(existing):
    for rows in [4, 0], (4, 0), [np.int64(4), 0], np.array([0, 9, 4])[::-2]:
        assert existing(rows, 5).tolist() == [4, 0]
    for rows in [], [5], [0, -1], [2**64], [0, 2**63], [True], [1.0], [[1]], np.ones(1, np.int32):
        assert existing(rows, 5) is None
