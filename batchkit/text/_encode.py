"""``Encode``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError, name_type
from batchkit._core._tree import children, rebuild
from batchkit.sources._rows._wrapped import numbered, read_rows
from batchkit.transforms._chain import Op
from batchkit.transforms._paths import field_at, keys_to, with_field

from ._examples import check_tokenizer
from ._rows import Path, batch_rows, is_path, key_of, name_path, value_at
from ._splitters import Splitter, splitter
from ._tokens import Token, detokenize, pieces_of, tokens_at
from ._vocab import Vocab

Text: TypeAlias = str | list[str | Token]


class Encode(Op):
    """A transform that turns a text field into int64 ids, and knows the way back.

    ``field`` is a name or dotted path, a position in a tuple, or None for the whole sample. It
    holds a str, which ``tokenizer`` splits as in ``tokenize``, or a list of tokens. The ids take
    its place, or with ``to`` are added beside it under that name. ``bos`` and ``eos`` put the
    vocabulary's start and end tokens around them. With ``max_length``, which counts those two, the
    rest of a longer text is left out. A tokenizer that splits otherwise than the one that the
    vocabulary was made with is a ``ValueError``.

    >>> from batchkit.text import Encode, Vocab
    >>> encode = Encode(Vocab(["be", "to"]), to="ids", tokenizer=str.split)
    >>> encode({"text": "to be"})
    {'text': 'to be', 'ids': array([1, 0])}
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
        if not is_path(field):
            raise TypeError(
                f"field must name one field, not {field!r:.100}.\nFor several, join an Encode for "
                "each with +."
            )
        if to is not None and not isinstance(to, str):
            raise TypeError(f"to is the name of a field to add, not {to!r}.")
        self._vocab, self._field, self._to = vocab, field, to
        # In the usual case, the field is a plain key and is replaced.
        self._key = field if type(field) is str and field.isidentifier() and to is None else None
        self._splitter = splitter(tokenizer)
        if tokenizer is not None:
            check_tokenizer(vocab._examples, vocab._tokenizer, vocab._unmarked_ids, self._splitter)
        self._missing_tokenizer = vocab._tokenizer if tokenizer is None else None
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

        A list of plain strings is given with a space between them.
        """
        values = self._read(source, indices)
        return [v if isinstance(v, str) else detokenize(_as_tokens(v)) for v in values]

    def tokens(self, source: Any, indices: Any) -> list[list[Token]]:
        """For each of a batch's ``indices``, the token of each id, unknown words included.

        The start and end tokens are there too, with no text. ``source`` must give the texts as
        this transform got them.
        """
        return [self._tokens(value) for value in self._read(source, indices)]

    def _apply(self, sample: Any) -> Any:
        if type(sample) is dict and self._key is not None:
            text = sample.get(self._key)
            if type(text) is str:
                return {**sample, self._key: self._ids(text)}
        ids = self._ids(self._text_of(sample))
        if self._field is None:
            return ids if self._to is None else {self._to: ids}
        if isinstance(sample, Mapping):
            keys = keys_to(sample, self._field)
            if self._to not in (None, keys[-1]):
                if self._to in field_at(sample, keys[:-1]):
                    raise ValueError(f"there is a field {self._to!r} already. Pass another to=.")
                keys[-1] = self._to
            return with_field(sample, keys, ids)
        if self._to is not None:
            raise TypeError(f"a {name_type(type(sample))} cannot take a new field. Leave to= out.")
        return rebuild(sample, {**(children(sample) or {}), key_of(sample, self._field): ids})

    def _text_of(self, sample: Any) -> Text:
        value = value_at(sample, self._field)
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, str):
            return value
        if isinstance(value, (list, tuple)) and all(isinstance(t, (str, Token)) for t in value):
            return list(value)
        raise TypeError(
            f"{name_path(self._field)} is the {name_type(type(value))} {value!r:.60}, where a str "
            "or a list of tokens is needed."
        )

    def _ids(self, text: Text) -> NDArray[np.int64]:
        pieces = self._split().pieces(text) if isinstance(text, str) else pieces_of(text)
        if self._before or self._after or self._room:
            pieces = self._before + pieces[: self._room] + self._after
        vocab = self._vocab
        return vocab._ids_of(pieces) if type(vocab) is Vocab else vocab.encode(pieces)

    def _split(self) -> Splitter:
        if self._missing_tokenizer is not None:
            raise ValueError(
                f"the vocabulary was made with the tokenizer {self._missing_tokenizer}, and Encode "
                "has none, so the ids would be wrong.\nGive Encode the same tokenizer=."
            )
        return self._splitter

    def _tokens(self, value: Text) -> list[Token]:
        if isinstance(value, str):
            text, tokens = value, tokens_at(value, self._split().spans(value))
        else:
            given = _as_tokens(value)
            text, tokens = detokenize(given), [t for t in given if t.piece is not None]
        tokens = tokens[: self._room]
        end = tokens[-1].end if tokens else 0
        # With no token of its own, a blank text is still held by the start or end token.
        blank = "" if tokens else text
        before = [Token("", blank, 0, 0, piece) for piece in self._before]
        after = [Token("", "" if before else blank, end, end, piece) for piece in self._after]
        return before + tokens + after

    def _read(self, source: Any, indices: Any) -> list[Text]:
        source = numbered(source, "the way back to a text")
        rows = batch_rows(indices, len(source))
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


def _as_tokens(given: list[str | Token]) -> list[Token]:
    """Tokens as they are. Among plain strings, all are set in a new text with spaces between."""
    tokens = [token for token in given if isinstance(token, Token)]
    if len(tokens) == len(given):
        return tokens
    words, spans, start = list(map(str, given)), [], 0
    for token, word in zip(given, words):
        spans += [(piece, start, start + len(word)) for piece in pieces_of([token])]
        start += len(word) + 1
    return tokens_at(" ".join(words), spans)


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
