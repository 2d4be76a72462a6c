"""Tokens that keep their place in the text, and lose none of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from batchkit._core._errors import name_type

from ._splitters import Span, splitter


class Token(NamedTuple):
    """A token, which is ``text[start:end]`` of the text that it came from.

    ``piece`` is what a vocabulary looks up: the same characters, or a subword tokenizer's spelling
    of them, such as ``"##ing"``. ``whitespace`` is all that lies between this token and the next,
    with any characters that the tokenizer dropped, and ``leading`` is all before a text's first
    token. Where a character is split into bytes, ``overlap`` counts the first characters of this
    token that earlier ones hold too.
    """

    text: str
    whitespace: str
    start: int
    end: int
    piece: str | None
    leading: str = ""
    overlap: int = 0

    def __str__(self) -> str:
        return self.text


def tokenize(text: str, tokenizer: Any = None) -> list[Token]:
    """The tokens of ``text``, from which ``detokenize`` gives back exactly that text.

    ``tokenizer`` is a spaCy pipeline or tokenizer, a Hugging Face tokenizer, or a function that
    gives parts of a text in order, such as ``str.split``, or ``list`` for characters. By default,
    each word and each other sign is a token.

    A text in which the tokenizer finds nothing, such as ``" "``, is held by one empty token. Its
    ``piece`` is None, and it gets no id.

    Of a spaCy pipeline, only the tokenizer runs. A Hugging Face tokenizer never cuts, pads or adds
    tokens here. Both refuse lone surrogates, so they see U+FFFD in their place.
    """
    if not isinstance(text, str):
        raise TypeError(f"tokenize takes one str, not a {name_type(type(text))}.")
    tokens = tokens_at(text, splitter(tokenizer).spans(text))
    return [Token("", text, 0, 0, None)] if text and not tokens else tokens


def detokenize(tokens: Iterable[Token]) -> str:
    """The text that ``tokens`` stand for, with its whitespace."""
    parts = []
    for token in tokens:
        if not isinstance(token, Token):
            raise TypeError(
                f"detokenize takes the tokens that tokenize gives, not {token!r:.60}.\n"
                "Plain strings have no whitespace: join them with ' '.join(...)."
            )
        parts += [token.leading, token.text[token.overlap :], token.whitespace]
    return "".join(parts)


def tokens_at(text: str, spans: list[Span]) -> list[Token]:
    """A token for each span. Together they hold each character of ``text`` once."""
    tokens: list[Token] = []
    following = [start for _, start, _ in spans[1:]] + [len(text)]
    held = 0
    for (piece, start, end), upto in zip(spans, following):
        leading, overlap = text[held:start], max(min(held, end) - start, 0)
        held = max(held, end)
        tokens.append(Token(text[start:end], text[held:upto], start, end, piece, leading, overlap))
        held = max(held, upto)
    return tokens


def pieces_of(tokens: Iterable[str | Token]) -> list[str]:
    """What a vocabulary is to look up."""
    given: list[Any] = list(tokens)
    if {str}.issuperset(map(type, given)):
        return given
    pieces = []
    for token in given:
        if isinstance(token, str):
            pieces.append(str.__str__(token))
        elif not isinstance(token, Token):
            raise TypeError(
                f"a token is a str, or comes from bk.text.tokenize, and {token!r:.60} is a "
                f"{name_type(type(token))}."
            )
        elif token.piece is not None:
            pieces.append(token.piece)
    return pieces
