"""The ids that characters have in a batch, and the way back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError, name_type
from batchkit._core._tensors import Array
from batchkit.text import Vocab

_UNKNOWN = "\ufffd"


class Numbering:
    """``ids[i]`` is the id of ``alphabet[i]``. Without a vocabulary, that is ``i``."""

    def __init__(self, alphabet: str, vocab: Any, where: str) -> None:
        if vocab is None:
            vocab = {character: number for number, character in enumerate(alphabet)}
        if not isinstance(vocab, (Vocab, Mapping)):
            raise TypeError(
                "vocab must be a bk.text.Vocab or a mapping of characters to ids, such as labml's "
                f"stoi, not a {name_type(type(vocab))}."
            )
        if isinstance(vocab, Vocab) and vocab._of_words and not all(c in vocab for c in alphabet):
            raise ValueError(
                f"vocab is a vocabulary of words, but {where} is numbered by character.\n"
                "Pass bk.text.Vocab.build(text, tokenizer=list), or index token ids instead."
            )
        self.ids = _ids(alphabet, vocab, where)
        self.is_plain = np.array_equal(self.ids, np.arange(len(alphabet)))
        # From the vocabulary, since a model may also write what this text does not have.
        self._texts: dict[int, str] = {}
        for token in vocab:
            number = whole_number(f"vocab[{token!r}]", vocab[token])
            self._texts[number] = _UNKNOWN if number in self._texts else str(token)

    def decode(self, ids: Array, mask: Array | None) -> Any:
        if ids.ndim > 1:
            return [
                self.decode(row, None if mask is None else mask[at]) for at, row in enumerate(ids)
            ]
        if mask is not None and not mask:
            return ""
        return "".join([self._texts.get(number, _UNKNOWN) for number in ids.tolist()])


def _ids(alphabet: str, vocab: Any, where: str) -> Array:
    ids, missing = [], []
    for character in alphabet:
        try:
            ids.append(whole_number(f"vocab[{character!r}]", vocab[character]))
        except KeyError:
            missing.append(character)
    if missing:
        raise SourceError(
            f"{where} has characters that vocab lacks: {''.join(missing)!r:.200}.\n"
            "Add them, or pass a bk.text.Vocab that has an unk token."
        )
    return np.array(ids, np.int64)
