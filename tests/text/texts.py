"""Strings that tokenizers stumble on."""

from hypothesis import strategies as st

from batchkit.text import detokenize, tokenize

PARTS = [
    *"abZ  \n\r\t.'\0é\u0301\u200b\xa0\ufeff\u3000😀中한\ufb01İ½\ud800\udc00",
    "[SEP]",
    "<unk>",
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)


def assert_lossless(text, tokenizer):
    tokens = tokenize(text, tokenizer)
    assert detokenize(tokens) == text
    assert all(token.text == text[token.start : token.end] for token in tokens)
