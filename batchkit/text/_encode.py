"""``Encode``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._batch import TupleBatch
from batchkit._core._checks import row_numbers, whole_number
from batchkit._core._errors import SourceError, name_field, name_type
from batchkit._core._tree import rebuild
from batchkit.transforms._chain import Step
from batchkit.transforms._fields import _at, _keys, _replaced

from ._arrays import on_host
from ._rows import Path, numbered, read_rows, value_at
from ._splitters import splitter
from ._tokens import Token, pieces_of, tokens_at
from ._vocab import Vocab


class Encode(Step):
    """A transform that turns a text field into int64 ids, and knows the way back.

    ``field`` is a name or dotted path, a position in a tuple, or None for the whole sample. It
    holds a str, which ``tokenizer`` splits as in ``tokenize``, or a list of tokens. The ids take
    its place, or with ``to`` are added beside it under that name. ``bos`` and ``eos`` put the
    vocabulary's start and end tokens around them. With ``max_length``, which counts those two, the
    rest of a longer text is left out.
    """

    _user_code = True  # A tokenizer may be.

    def __init__(
        self,
        vocab: Vocab,
        field: Path = "text",
        *,
        to: str | None = None,
        tokenizer: Any = None,
        bos: bool = False,
        eos: bool = False,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(vocab, Vocab):
            raise TypeError(
                f"Encode takes a bk.text.Vocab first, not a {name_type(type(vocab))}.\n"
                "Make one with Vocab.build(texts) or Vocab.from_tokenizer(tokenizer)."
            )
        if to is not None and not isinstance(to, str):
            raise TypeError(f"to is the name of a field to add, not {to!r}.")
        self._vocab, self._field, self._to = vocab, field, to
        self._splitter = splitter(tokenizer)
        self._before, self._after = _marker(vocab, "bos", bos), _marker(vocab, "eos", eos)
        self._room = None
        if max_length is not None:
            markers = len(self._before + self._after)
            self._room = whole_number("max_length", max_length, markers + 1) - markers

    def __repr__(self) -> str:
        return f"Encode({self._field!r})"

    def __call__(self, sample: Any) -> Any:
        """The encoded sample. The one given is left as it is."""
        return self._apply(sample)

    def texts(self, source: Any, indices: Any) -> list[str]:
        """The whole text of each of a batch's ``indices``, read again from ``source``.

        A list of tokens is given with a space between them.
        """
        values = self._read(source, indices)
        return [value if isinstance(value, str) else " ".join(value) for value in values]

    def tokens(self, source: Any, indices: Any) -> list[list[Token]]:
        """For each of a batch's ``indices``, the token of each id, unknown words included.

        The start and end tokens are there too, with no text. ``source`` must give the texts as
        this transform got them.
        """
        return [self._tokens(value) for value in self._read(source, indices)]

    def _apply(self, sample: Any) -> Any:
        ids = self._ids(self._text_of(sample))
        if self._field is None:
            return ids if self._to is None else {self._to: ids}
        if isinstance(sample, Mapping):
            keys = _keys(sample, self._field)
            if self._to not in (None, keys[-1]):
                if self._to in _at(sample, keys[:-1]):
                    raise ValueError(f"there is a field {self._to!r} already. Pass another to=.")
                keys[-1] = self._to
            return _replaced(sample, keys, ids)
        if self._to is not None:
            raise TypeError(f"a {name_type(type(sample))} cannot take a new field. Leave to= out.")
        parts = dict(enumerate(sample))
        at = sample._fields.index(self._field) if isinstance(self._field, str) else self._field
        parts[at % len(parts)] = ids
        return rebuild(sample, parts)

    def _text_of(self, sample: Any) -> str | list[str]:
        value = value_at(sample, self._field)
        if isinstance(value, str):
            return value
        if isinstance(value, (list, tuple, np.ndarray)) and all(
            isinstance(token, (str, Token)) for token in value
        ):
            return pieces_of(value)
        subject = name_field("" if self._field is None else str(self._field))
        raise TypeError(
            f"{subject} is the {name_type(type(value))} {value!r:.60}, where a str or a list of "
            "tokens is needed."
        )

    def _ids(self, text: str | list[str]) -> NDArray[np.int64]:
        pieces = self._splitter.pieces(text) if isinstance(text, str) else text
        return self._vocab.encode(self._before + pieces[: self._room] + self._after)

    def _tokens(self, value: str | list[str]) -> list[Token]:
        text = value if isinstance(value, str) else " ".join(value)
        if isinstance(value, str):
            spans = self._splitter.spans(text)
        else:
            spans, start = [], 0
            for piece in value:
                spans.append((piece, start, start + len(piece)))
                start += len(piece) + 1
        tokens = tokens_at(text, spans)[: self._room]
        end = tokens[-1].end if tokens else 0
        # With no token of its own, a blank text is still held by the start or end token.
        blank = "" if tokens else text
        before = [Token("", blank, 0, 0, piece) for piece in self._before]
        after = [Token("", "" if before else blank, end, end, piece) for piece in self._after]
        return before + tokens + after

    def _read(self, source: Any, indices: Any) -> list[str | list[str]]:
        if isinstance(indices, (Mapping, TupleBatch)):
            raise TypeError("indices is a whole batch. Pass batch.indices.")
        source = numbered(source, "the way back to a text")
        rows = row_numbers("indices", on_host(indices, "indices"), len(source)).tolist()
        texts = []
        for row, sample in zip(rows, read_rows(source, rows)):
            try:
                texts.append(self._text_of(sample))
            except (TypeError, LookupError) as error:
                raise SourceError(
                    f"row {row} of the source has no text: {error}\n"
                    "Pass the source as it was before it was encoded."
                ) from None
        return texts


def _marker(vocab: Vocab, role: str, wanted: bool) -> list[str]:
    if wanted not in (False, True):
        raise TypeError(f"{role} must be True or False, not {wanted!r}. The Vocab names the token.")
    token = vocab._roles[role]
    if not wanted:
        return []
    if token is None:
        raise ValueError(
            f"{role}=True, but the vocabulary has no such token.\nBuild it with {role}='<{role}>'."
        )
    return [token]
