"""Telling a vocabulary's tokenizer from another, by the ids that it gives for some examples.

A name would not do: all lambdas share one, as do all of a library's models, and one tokenizer can
be written in many ways.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from batchkit._random._global import OwnGlobals

from ._splitters import Splitter, splitter

if TYPE_CHECKING:
    from ._vocab import Vocab

Examples: TypeAlias = dict[str, list[int]]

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
_BY_NAME = {"list": list, "str.split": str.split}


def examples_of(vocab: Vocab, tokenizer: Any) -> Examples:
    """No text of the corpus is among them, since a vocabulary is often published without it."""
    split = splitter(tokenizer)
    words = [token for token in vocab.tokens if token not in vocab.specials]
    step = max(1, len(words) // 8)
    own = [" ".join(words[at : at + 3])[:24].strip() for at in range(0, len(words), step)]
    examples = {}
    with OwnGlobals(0):
        for text in filter(None, [*_TEXTS, *own]):
            ids = _ids(vocab, split, text)
            if ids is not None and all(_ids(vocab, split, text) == ids for _ in range(2)):
                examples[text] = ids
    return examples


def examples_by_name(vocab: Vocab, name: str | None) -> Examples:
    return examples_of(vocab, _BY_NAME[name]) if name in _BY_NAME else {}


def check_tokenizer(vocab: Vocab, split: Splitter) -> None:
    """One that draws random numbers, as BPE dropout does, cannot be told by what it gives."""
    with OwnGlobals(0):
        for text, expected in vocab._examples.items():
            ids = _ids(vocab, split, text)
            if ids is None or ids == expected:
                continue
            if any(_ids(vocab, split, text) != ids for _ in range(_TRIES)):
                return
            name = f"the tokenizer {vocab._tokenizer}" if vocab._tokenizer else "the default one"
            raise ValueError(
                f"this tokenizer is not the vocabulary's, which was made with {name}: it splits "
                f"{text!r} into {split.pieces(text)}, which have the ids {ids} in place of "
                f"{expected}.\nGive Encode the vocabulary's tokenizer, or build the vocabulary "
                "with this one. To pair the two all the same, make it as "
                "Vocab(vocab.tokens, unk=...)."
            )


def _ids(vocab: Vocab, split: Splitter, text: str) -> list[int] | None:
    """Without the markers that a function may add. None if the tokenizer takes no such text."""
    try:
        pieces = split.pieces(text)
    except Exception:
        return None
    unknown, skipped = -1 if vocab.unk_id is None else vocab.unk_id, vocab._skipped()
    return [vocab._ids.get(vocab._key(p) or p, unknown) for p in pieces if p not in skipped]
