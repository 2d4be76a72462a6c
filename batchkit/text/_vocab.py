"""``Vocab``."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchkit._core._checks import whole_number
from batchkit._core._errors import name_type

from . import _vocab_file
from ._arrays import on_host
from ._examples import BY_NAME, Examples, examples_of
from ._lookup import look_up
from ._splitters import hugging_face_backend, splitter
from ._tokens import Token, pieces_of


class Vocab:
    """Tokens and their ids. A token's id is its place in ``tokens``.

    ``pad``, ``unk``, ``bos`` and ``eos`` name the tokens for padding, for all that is unknown, and
    for a sequence's start and end; ``specials`` names any others that are not text. Their ids are
    ``pad_id``, ``unk_id``, ``bos_id`` and ``eos_id``, or None. With ``lowercase``, tokens are
    looked up in lower case. A vocabulary never changes.

    ``vocab[token]`` is a token's id. That of an unknown one is ``unk_id``, or without it a
    ``KeyError``. ``len``, ``in`` and iteration go by the tokens.

    A token that spells a special one gets its id, so with ``str.split``, ``</s>`` in a text is the
    end token. The default tokenizer splits it into signs, and so does a Hugging Face tokenizer that
    was loaded with ``split_special_tokens=True``.

    >>> from batchkit.text import Vocab
    >>> vocab = Vocab.build(["to be or not to be"], min_count=2)
    >>> vocab.decode(vocab.encode(["not", "to", "be"]))
    ['<unk>', 'to', 'be']
    """

    # Not set in __init__, so that a vocabulary that was pickled without them opens.
    _examples: Examples = {}  # noqa: RUF012

    def __init__(
        self,
        tokens: Iterable[str],
        *,
        pad: str | None = None,
        unk: str | None = None,
        bos: str | None = None,
        eos: str | None = None,
        specials: Iterable[str] = (),
        lowercase: bool = False,
    ) -> None:
        if isinstance(tokens, (Set, Mapping)):
            raise TypeError(
                f"tokens must be in the order of their ids, and a {name_type(type(tokens))} does "
                "not say which that is.\nPass sorted(tokens), or for a dict of ids, "
                "sorted(ids, key=ids.get)."
            )
        self.tokens = tuple(pieces_of(tokens))
        self.lowercase = bool(lowercase)
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            first, token = next((n, t) for n, t in enumerate(self.tokens) if n != self._ids[t])
            raise ValueError(f"the token {token!r} has two ids, {first} and {self._ids[token]}.")
        self._roles = {"pad": pad, "unk": unk, "bos": bos, "eos": eos}
        named = _specials(self._roles.values(), specials)
        for token in named:
            if token not in self._ids:
                raise ValueError(f"the special token {token!r} is not among the tokens. Add it.")
        self.specials = tuple(sorted(named, key=self._ids.__getitem__))
        self._specials = frozenset(named)
        self.pad_id, self.unk_id, self.bos_id, self.eos_id = (
            None if token is None else self._ids[token] for token in self._roles.values()
        )
        ordinary = [token for token in self.tokens if token not in self._specials]
        for token in ordinary if lowercase else ():
            if token != token.lower():
                raise ValueError(f"with lowercase=True, the token {token!r} would never be found.")
        self._of_words = 2 * sum(len(token) > 1 for token in ordinary) > len(ordinary)
        self._tokenizer: str | None = None  # Its name, if the default one did not give the tokens.

    @classmethod
    def build(
        cls,
        texts: Iterable[str | Iterable[str | Token]],
        *,
        tokenizer: Any = None,
        min_count: int = 1,
        max_size: int | None = None,
        pad: str | None = "<pad>",
        unk: str | None = "<unk>",
        bos: str | None = None,
        eos: str | None = None,
        specials: Iterable[str] = (),
        lowercase: bool = False,
    ) -> Vocab:
        """The vocabulary of ``texts``, each a str for ``tokenizer`` to split, or a list of tokens.

        ``tokenizer`` is as for ``tokenize``: ``list`` gives a vocabulary of characters. The special
        tokens come first, in the order of the arguments. Then come those seen ``min_count`` times
        or more, the most frequent first and in code point order among equals, up to ``max_size``
        tokens in all.
        """
        first = _specials((pad, unk, bos, eos), specials)
        min_count = whole_number("min_count", min_count, 1)
        if max_size is not None and whole_number("max_size", max_size, 1) < len(first):
            raise ValueError(f"max_size={max_size} leaves no room for the special tokens {first}.")
        counts, was_split = _count(texts, tokenizer)
        for token in first:
            counts.pop(token, None)
        if lowercase:
            counts, cased = collections.Counter(), counts
            for token, count in cased.items():
                counts[token.lower()] += count
        kept = sorted(t for t, count in counts.items() if count >= min_count and t not in first)
        kept.sort(key=counts.__getitem__, reverse=True)
        tokens = [*first, *kept][:max_size]
        vocab = cls(tokens, pad=pad, unk=unk, bos=bos, eos=eos, specials=first, lowercase=lowercase)
        vocab._tokenizer = _name_of(tokenizer)
        if was_split or tokenizer is not None:
            vocab._examples = vocab._examples_of(tokenizer)
        return vocab

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Vocab:
        """A Hugging Face tokenizer's own tokens and ids. BERT's [CLS] is ``bos``, [SEP] ``eos``.

        A bare ``tokenizers.Tokenizer`` does not say which tokens start and end a text. To get them,
        pass the tokenizer that ``transformers.AutoTokenizer`` gives.
        """
        backend = hugging_face_backend(tokenizer)
        if backend is None:
            raise TypeError(
                f"from_tokenizer takes a Hugging Face tokenizer, not {tokenizer!r:.100}.\n"
                "For any other, use Vocab.build(texts, tokenizer=...)."
            )
        ids = backend.get_vocab()
        tokens = sorted(ids, key=ids.__getitem__)
        for number, token in enumerate(tokens):
            if ids[token] != number:
                raise ValueError(
                    f"the tokenizer's ids do not count up from 0: {token!r} has {ids[token]} where "
                    f"{number} is due.\nCall the tokenizer itself in a transform."
                )

        def named(*roles: str) -> str | None:
            found = (getattr(tokenizer, f"{role}_token", None) for role in roles)
            return next((str(token) for token in found if token is not None), None)

        # A bare tokenizers.Tokenizer knows no roles but these two.
        pad = named("pad") or (backend.padding or {}).get("pad_token")
        unk = named("unk") or _unk_of(backend)
        added = backend.get_added_tokens_decoder().values()
        vocab = cls(
            tokens,
            pad=pad if pad in ids else None,
            unk=unk if unk in ids else None,
            bos=named("cls", "bos"),
            eos=named("sep", "eos"),
            specials=[token.content for token in added if token.special],
        )
        vocab._tokenizer, vocab._examples = _name_of(tokenizer), vocab._examples_of(tokenizer)
        return vocab

    def encode(self, tokens: Iterable[str | Token]) -> NDArray[np.int64]:
        """The ids of tokens, or of a str's characters. Without ``unk``, all must be known."""
        if isinstance(tokens, str) and self._of_words:
            raise TypeError(
                "a str is encoded character by character, and this is a vocabulary of words.\n"
                "Pass bk.text.tokenize(text), or for one token, use vocab[token]."
            )
        return self._ids_of(pieces_of(tokens))

    def _ids_of(self, pieces: list[str]) -> NDArray[np.int64]:
        if self.lowercase:
            pieces = [piece if piece in self._specials else piece.lower() for piece in pieces]
        unknown = -1 if self.unk_id is None else self.unk_id
        ids = look_up(self._ids, pieces, unknown)
        if unknown < 0 and len(ids) and ids.min() < 0:
            at = int(ids.argmin())
            raise ValueError(
                f"token {at}, {pieces[at]!r:.60}, is not in the vocabulary, which has no token for "
                "unknown ones.\nMake the vocabulary with unk='<unk>', or from text that has it."
            )
        return ids

    def decode(self, ids: Any, *, skip_specials: bool = False) -> list[Any]:
        """The tokens of ids in a list or any backend's tensor; of a batch, a list for each row.

        ``skip_specials`` leaves out all special tokens but ``unk``, which stands for text.
        """
        skipped = self._skipped() if skip_specials else frozenset()

        def tokens(array: NDArray[Any]) -> list[Any]:
            if array.ndim > 1:
                return [tokens(row) for row in array]
            return [t for t in map(self.tokens.__getitem__, array.tolist()) if t not in skipped]

        if isinstance(ids, (list, tuple)) and ids and on_host(ids[0], "ids").ndim:
            # One by one, since rows without padding differ in length.
            return [tokens(self._checked(row, f"row {at} of ids")) for at, row in enumerate(ids)]
        return tokens(np.atleast_1d(self._checked(ids, "ids")))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the vocabulary to a JSON file. A file that is there is replaced in one step."""
        made = {"tokenizer": self._tokenizer, "examples": self._examples}
        _vocab_file.write(path, {**made, **self._arguments()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocab:
        """The vocabulary that ``save`` wrote. Any other file is a ``SourceError``."""
        arguments = _vocab_file.read(path)
        tokenizer, examples = arguments.pop("tokenizer"), arguments.pop("examples", None)
        try:
            vocab = cls(**arguments)
        except (TypeError, ValueError) as error:
            raise _vocab_file.not_a_vocab(
                path, str(error).partition(".\n")[0].rstrip(".")
            ) from None
        vocab._tokenizer = tokenizer
        if examples is None:
            examples = vocab._examples_of(BY_NAME[tokenizer]) if tokenizer in BY_NAME else {}
        vocab._examples = examples
        return vocab

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tokens)

    def __contains__(self, token: object) -> bool:
        return self._key(token) in self._ids

    def __getitem__(self, token: str | Token) -> int:
        """A token's id. That of an unknown one is ``unk_id``, or without it a ``KeyError``."""
        key = self._key(token)
        if key is None:
            raise TypeError(f"{token!r:.60} is not a token. For an id's, use vocab.tokens[id].")
        if key in self._ids or self.unk_id is None:
            return self._ids[key]
        return self.unk_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocab) and self._arguments() == other._arguments()

    def __hash__(self) -> int:
        return hash(self.tokens)

    def __repr__(self) -> str:
        roles = [f"{role}={token!r}" for role, token in self._roles.items() if token is not None]
        return f"Vocab({', '.join([f'{len(self)} tokens', *roles])})"

    def _key(self, token: object) -> str | None:
        piece = token.piece if isinstance(token, Token) else token
        if not isinstance(piece, str):
            return None
        return piece.lower() if self.lowercase and piece not in self._ids else piece

    def _examples_of(self, tokenizer: Any) -> Examples:
        words = [token for token in self.tokens if token not in self._specials]
        return examples_of(words, self._unmarked_ids, tokenizer)

    def _unmarked_ids(self, pieces: list[str]) -> list[int]:
        """Without the markers that a tokenizer may add."""
        unknown, skipped = -1 if self.unk_id is None else self.unk_id, self._skipped()
        return [self._ids.get(self._key(p) or p, unknown) for p in pieces if p not in skipped]

    def _arguments(self) -> dict[str, Any]:
        lists = {"specials": self.specials, "tokens": self.tokens}
        return {"lowercase": self.lowercase, **self._roles, **lists}

    def _skipped(self) -> frozenset[str]:
        """The tokens that stand for no text. GPT-2's ``unk`` is one: it is ``eos`` as well."""
        roles = self._roles
        only_unk = {roles["unk"]} - {roles["pad"], roles["bos"], roles["eos"]}
        return self._specials - only_unk

    def _checked(self, ids: Any, name: str) -> NDArray[np.int64]:
        array = on_host(ids, name)
        # MXNet's argmax gives floats.
        whole = array.dtype.kind in "iu" or (
            array.dtype.kind == "f" and (array == array.round()).all()
        )
        if not whole:
            raise TypeError(
                f"{name} must hold whole numbers, not {array.dtype} values.\n"
                "If these are a model's scores, pass their argmax."
            )
        outside = (array < 0) | (array >= len(self))
        if outside.any():
            raise ValueError(
                f"{name} has the id {array[outside][0]} at {np.argwhere(outside)[0].tolist()}, and "
                f"this vocabulary's are 0 to {len(self) - 1}.\nUse the vocabulary that made them, "
                "and put its pad_id in place of any other padding."
            )
        return array.astype(np.int64, copy=False)


def _specials(roles: Iterable[str | None], others: Iterable[str]) -> list[str]:
    if isinstance(others, (str, Set)):
        raise TypeError(f"specials must be a list of tokens, not {others!r:.100}.")
    named = [*(token for token in roles if token is not None), *others]
    for token in named:
        if not isinstance(token, str):
            raise TypeError(f"a special token is a str such as '<pad>', not {token!r:.60}.")
    return list(dict.fromkeys(named))


def _name_of(tokenizer: Any) -> str | None:
    if tokenizer is None:
        return None
    return str(getattr(tokenizer, "__qualname__", None) or name_type(type(tokenizer)))


def _unk_of(backend: Any) -> Any:
    if hasattr(backend.model, "unk_token"):
        return backend.model.unk_token
    number = json.loads(backend.to_str())["model"].get("unk_id")  # A Unigram model's.
    return None if number is None else backend.id_to_token(number)


def _count(texts: Iterable[Any], tokenizer: Any) -> tuple[collections.Counter[str], bool]:
    """The tokens, and whether the tokenizer gave any of them."""
    if isinstance(texts, str):
        if tokenizer is None:
            raise TypeError(
                "texts is one str.\nFor its words, pass [text]; for its characters, tokenizer=list."
            )
        texts = [texts]
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise TypeError(
            "texts is a mapping or a table.\nPass the texts alone, as in columns['text']."
        )
    split, was_split = splitter(tokenizer), False
    counts: collections.Counter[str] = collections.Counter()
    for row, text in enumerate(texts):
        if isinstance(text, str):
            counts.update(split.pieces(text))
            was_split = True
        elif isinstance(text, Token):
            counts.update(pieces_of([text]))
        elif isinstance(text, Iterable) and not isinstance(text, (Mapping, bytes)):
            counts.update(pieces_of(text))
        else:
            raise TypeError(
                f"row {row} of texts is a {name_type(type(text))}: {text!r:.100}.\nEach must be a "
                "str or a list of tokens, as in (row['text'] for row in rows)."
            )
    if not counts:
        raise ValueError("texts has no tokens.\nIf it is a generator, it may have been used up.")
    return counts, was_split
