import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from batchkit.text import blocks


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 2**40), max_size=12), max_size=8),
    st.integers(1, 7),
    st.sampled_from([None, 0, 9]),
)
def test_blocks_are_the_joined_sequences_without_the_incomplete_end(sequences, length, eos):
    joined = [token for ids in sequences for token in ids + [eos] * (eos is not None)]
    found = list(blocks(sequences, length, eos=eos))
    assert all(block.dtype == np.int64 for block in found)
    assert [block.tolist() for block in found] == [
        joined[start : start + length] for start in range(0, len(joined) - length + 1, length)
    ]


def test_blocks_read_no_further_than_they_must():
    sequences = iter([np.arange(5, dtype="u2"), [9]])
    assert next(blocks(sequences, 5)).tolist() == [0, 1, 2, 3, 4]
    assert next(sequences) == [9]


@pytest.mark.parametrize("bad", ["text", [1.5], [[1, 2]], {"ids": [1]}, 3, None, [2**63], [True]])
def test_a_sequence_that_is_not_token_ids_is_named(bad):
    with pytest.raises(bk.SourceError, match=r"sequence 1 is .* where token ids are needed"):
        list(blocks([[1], bad], 4))


def test_a_wrong_argument_fails_at_the_call():
    with pytest.raises(ValueError, match="length must be at least 1"):
        blocks([], 0)
    with pytest.raises(TypeError, match="eos must be an integer"):
        blocks([], 4, eos="</s>")
