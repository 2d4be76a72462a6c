import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batchkit.text import Vocab, detokenize, tokenize
from tests.text.texts import TEXTS, assert_lossless


@pytest.mark.parametrize("tokenizer", [None, list, str.split, lambda text: text.split(" ")])
@settings(max_examples=60)
@given(TEXTS | st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join))
@example(" \n")
def test_every_string_comes_back(tokenizer, text):
    assert_lossless(text, tokenizer)


def test_tokens_have_their_span_and_trailing_whitespace():
    tokens = tokenize("  Is't a verdict?\r\n")
    assert [token[:4] for token in tokens] == [
        ("Is't", " ", 2, 6),
        ("a", " ", 7, 8),
        ("verdict", "", 9, 16),
        ("?", "\r\n", 16, 17),
    ]
    assert tokens[0].leading == "  "


def test_words_are_not_cut_at_their_marks():
    words = ["नमस्ते", "Zoe\u0308", "it\u2019s", "\u2764\ufe0f"]
    assert list(map(str, tokenize(" ".join(words)))) == words


def test_tokens_can_be_changed_cut_and_joined():
    first, second = tokenize("Hail, Caesar! "), tokenize("Speak.")
    first[2] = first[2]._replace(text="Marcius")
    assert detokenize(first[2:] + second) == "Marcius! Speak."


def test_a_blank_text_has_no_ids():
    assert tokenize("") == []
    assert Vocab.build(["a b"]).encode(tokenize(" \n")).tolist() == []


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tokenize(b"a"), TypeError, "one str, not a bytes"),
        (lambda: tokenize("a", "gpt2"), TypeError, "load it first"),
        (lambda: tokenize("A b", lambda s: s.lower().split()), ValueError, "lowercase=True"),
        (lambda: tokenize("a", str.lower), TypeError, "must give a list of str"),
        (lambda: tokenize("a", lambda s: [1]), TypeError, "must give a list of str"),
        (lambda: detokenize(["a"]), TypeError, "tokens that tokenize gives"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
