"""Telling a vocabulary's tokenizer from another, by the ids that it gives for some examples.

A name would not do: all lambdas share one, as do all of a library's models, and one tokenizer can
be written in many ways.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from batchkit._random._global import OwnGlobals

from ._splitters import Splitter, splitter

Examples: TypeAlias = dict[str, list[int]]
_IdsOf: TypeAlias = Callable[[list[str]], list[int]]

# They are short, so that a tokenizer which also cuts long texts counts as the same.
_TEXTS = (
    "to be or not",
    "Hello, World!",
    "It's 3.14 (or so).",
    "well-known a_b x/y",
    "Unbelievably tokenized",
    "naïve Éclair",
    "東京に行きます",
    "Привет мир",
    "ACGTTGCAAC",
)
_TRIES = 16
# All that a file of version 1 says of its tokenizer is the name.
BY_NAME = {"list": list, "str.split": str.split}


def examples_of(words: list[str], ids_of: _IdsOf, tokenizer: Any) -> Examples:
    """No text of the corpus is among them, since a vocabulary is often published without it."""
    split = splitter(tokenizer)
    step = max(1, len(words) // 8)
    own = [" ".join(words[at : at + 3])[:24].strip() for at in range(0, len(words), step)]
    examples = {}
    with OwnGlobals(0):
        for text in filter(None, [*_TEXTS, *own]):
            ids = _ids(ids_of, split, text)
            if ids is not None and all(_ids(ids_of, split, text) == ids for _ in range(2)):
                examples[text] = ids
    return examples


def check_tokenizer(examples: Examples, own: str | None, ids_of: _IdsOf, split: Splitter) -> None:
    """One that draws random numbers, as BPE dropout does, cannot be told by what it gives."""
    with OwnGlobals(0):
        for text, expected in examples.items():
            ids = _ids(ids_of, split, text)
            if ids is None or ids == expected:
                continue
            if any(_ids(ids_of, split, text) != ids for _ in range(_TRIES)):
                return
            name = f"the tokenizer {own}" if own else "the default one"
            raise ValueError(
                f"this tokenizer is not the vocabulary's, which was made with {name}: it splits "
                f"{text!r} into {split.pieces(text)}, which have the ids {ids} in place of "
                f"{expected}.\nGive Encode the vocabulary's tokenizer, or build the vocabulary "
                "with this one. To pair the two all the same, make it as "
                "Vocab(vocab.tokens, unk=...), and name its pad, bos and eos too."
            )


def _ids(ids_of: _IdsOf, split: Splitter, text: str) -> list[int] | None:
    """None if the tokenizer takes no such text."""
    try:
        pieces = split.pieces(text)
    except Exception:
        return None
    return ids_of(pieces)
