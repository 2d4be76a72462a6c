"""Each kind of tokenizer, as pieces and their character spans."""

from __future__ import annotations

import copy
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

from batchkit._core._errors import name_type
from batchkit._core._tree import class_names

from ._lookup import ASCII_WORD, ascii_words

Span: TypeAlias = tuple[str, int, int]  # The piece, its start and its end.

_SURROGATE = re.compile("[\ud800-\udfff]")


class Splitter(Protocol):
    def pieces(self, text: str) -> list[str]:
        """The pieces of ``spans``, at less cost."""

    def spans(self, text: str) -> list[Span]: ...


def splitter(tokenizer: Any) -> Splitter:
    if tokenizer is None:
        return _Words()
    names = class_names(tokenizer)
    if "spacy.Language" in names:
        return _Spacy(tokenizer.tokenizer)
    if names & {"spacy.Tokenizer", "spacy.DummyTokenizer"}:
        return _Spacy(tokenizer)
    backend = hugging_face_backend(tokenizer)
    if backend is not None:
        return _HuggingFace(backend, getattr(tokenizer, "split_special_tokens", None))
    if callable(tokenizer):
        return _Function(tokenizer)
    raise TypeError(
        "tokenizer must be a spaCy pipeline, a Hugging Face tokenizer or a function such as "
        f"str.split, not {tokenizer!r:.100}.\nTo use a model's, load it first, as with "
        "transformers.AutoTokenizer.from_pretrained(name)."
    )


def hugging_face_backend(tokenizer: Any) -> Any:
    """The ``tokenizers.Tokenizer`` that does the work, or None for another library's tokenizer."""
    names = class_names(tokenizer)
    if "tokenizers.Tokenizer" in names:
        return tokenizer
    if "tokenizers.BaseTokenizer" in names:
        return tokenizer._tokenizer
    if "transformers.PreTrainedTokenizerBase" not in names:
        return None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"{type(tokenizer).__name__} does not tell where its tokens are in the text.\n"
            "Use a tokenizer whose is_fast is True."
        )
    return tokenizer.backend_tokenizer


class _Words:
    def pieces(self, text: str) -> list[str]:
        return ascii_words(text) if text.isascii() else _word_pattern().findall(text)

    def spans(self, text: str) -> list[Span]:
        pattern = ASCII_WORD if text.isascii() else _word_pattern()
        return [(word[0], *word.span()) for word in pattern.finditer(text)]


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    # \w leaves out combining marks, and so would cut Hindi, or an accent, inside a word.
    planes = itertools.chain(range(0x20000), range(0xE0100, 0xE01F0))
    runs = itertools.groupby(map(chr, planes), lambda sign: unicodedata.category(sign)[0] == "M")
    ranges = [list(run) for is_mark, run in runs if is_mark]
    marks = "".join(f"{run[0]}-{run[-1]}" for run in ranges) + "\u200c\u200d"
    return re.compile(rf"\w[\w{marks}]*(?:['\u2019]\w[\w{marks}]*)*|\S[{marks}]*")


class _Function:
    def __init__(self, function: Callable[[str], Iterable[str]]) -> None:
        self._function = function

    def pieces(self, text: str) -> list[str]:
        result = self._function(text)
        if isinstance(result, Iterable) and not isinstance(result, str):
            pieces = list(result)
            if (kinds := set(map(type, pieces))) <= {str}:
                return pieces
            if all(issubclass(kind, str) for kind in kinds):
                return list(map(str.__str__, pieces))
        raise TypeError(
            f"a tokenizer that is a function must give a list of str, and this one gave the "
            f"{name_type(type(result))} {result!r:.100}.\nPass a library's tokenizer itself, not a "
            "function that calls it."
        )

    def spans(self, text: str) -> list[Span]:
        return _found_in_turn(self.pieces(text), text)


def _found_in_turn(pieces: list[str], text: str) -> list[Span]:
    spans, end = [], 0
    for piece in pieces:
        start = text.find(piece, end)
        if start < 0:
            raise ValueError(
                f"the tokenizer gave {piece!r:.60}, which is not in the text from character {end} "
                f"on: {text[end : end + 60]!r}.\nIt must give parts of the text, unchanged and in "
                "order. To ignore case, build the Vocab with lowercase=True; to use a library's "
                "tokenizer, pass the tokenizer itself."
            )
        end = start + len(piece)
        spans.append((piece, start, end))
    return spans


def _encodable(text: str) -> str:
    """The text at the same length, without the lone surrogates that both libraries refuse."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class _Spacy:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def pieces(self, text: str) -> list[str]:
        return [token.text for token in self._tokenizer(_encodable(text))]

    def spans(self, text: str) -> list[Span]:
        text = _encodable(text)
        doc = self._tokenizer(text)
        if doc.text != text:  # Some languages' tokenizers change whitespace, and offsets with it.
            return _found_in_turn([token.text for token in doc], text)
        return [(token.text, token.idx, token.idx + len(token)) for token in doc]


class _HuggingFace:
    def __init__(self, backend: Any, split_specials: bool | None) -> None:
        self._backend = backend
        # Kept here, because a backend forgets it when it is pickled for a worker.
        self._split_specials = bool(
            backend.encode_special_tokens if split_specials is None else split_specials
        )

    def pieces(self, text: str) -> list[str]:
        return self._encoded(text)[0]

    def spans(self, text: str) -> list[Span]:
        pieces, encoding = self._encoded(text)
        return [(piece, start, end) for piece, (start, end) in zip(pieces, encoding.offsets)]

    def _encoded(self, text: str) -> tuple[list[str], Any]:
        backend, split = self._backend, self._split_specials
        # A model's file may ask for these, and transformers leaves them as its last call set them.
        if backend.truncation or backend.padding or backend.encode_special_tokens != split:
            backend = _own_copy(backend, split, len(backend.get_added_tokens_decoder()))
        encoding = backend.encode(_encodable(text), add_special_tokens=False)
        # Not encoding.tokens: those have RoBERTa's " <mask>" and T5's unknowns as they were typed.
        return list(map(backend.id_to_token, encoding.ids)), encoding


@functools.lru_cache(maxsize=4)
def _own_copy(backend: Any, split_specials: bool, added_tokens: int) -> Any:
    """A copy that neither cuts nor pads. It is made anew when tokens have been added."""
    own = copy.deepcopy(backend)
    own.no_truncation()
    own.no_padding()
    own.encode_special_tokens = split_specials
    return own
