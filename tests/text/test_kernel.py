"""The compiled splitting and looking up of words, against those in Python."""

from hypothesis import given
from hypothesis import strategies as st

from batchkit.text import _kernel, _lookup


@given(st.text("aZ_9'' .") | st.text(st.characters(max_codepoint=127)))
def test_the_same_words_are_found(text):
    assert _kernel.ascii_words(text) == _lookup.ASCII_WORD.findall(text)


@given(st.lists(st.sampled_from("abc")))
def test_the_same_ids_are_found(pieces):
    both = [
        way({"a": 2**40, "b": 0}, pieces, -1)
        for way in (_kernel.look_up, _lookup.look_up_in_python)
    ]
    assert both[0].dtype == both[1].dtype and both[0].tolist() == both[1].tolist()
