"""The chunks of a corpus, to be found by their embeddings."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError
from batchkit._core._progress_bar import progress_bar
from batchkit._core._tensors import Array

from ._corpus import Corpus, token_ids
from ._embedding import CHUNKS_PER_CALL, check_function, embedded, listed
from ._index_files import Contents, read_index, write_index
from ._ngrams import NgramEncoder
from ._search import CODEBOOK, Barred, Searcher, load_faiss, train_ivfpq

_KINDS = ("auto", "exact", "ivfpq")
_MOST_EXACT = 20_000
_PROBES = 96


class ChunkIndex:
    """The chunks of a corpus, indexed by their embeddings. Make one with ``build`` or ``load``.

    ``len(index)`` counts the chunks. Chunk ``i`` starts at offset ``i * chunk_len``.

    >>> from batchkit.retrieval import ChunkIndex
    >>> index = ChunkIndex.build("red fox old owl big cat ", chunk_len=4, progress=False)
    >>> offsets, distances = index.search(["owl "], neighbors=1)
    >>> offsets.tolist()
    [[12]]
    """

    _contents: Contents

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make an index with ChunkIndex.build(corpus) or ChunkIndex.load(path).")

    @classmethod
    def _of(cls, contents: Contents) -> ChunkIndex:
        index = cls.__new__(cls)
        index._contents = contents
        return index

    @classmethod
    def build(
        cls,
        corpus: Any,
        chunk_len: int = 16,
        embed: Callable[[list[Any]], Any] | None = None,
        *,
        kind: Literal["auto", "exact", "ivfpq"] = "auto",
        probes: int = _PROBES,
        progress: bool = True,
    ) -> ChunkIndex:
        """Index each chunk of a text, or of a row of token ids, that has a whole chunk after it.

        ``embed`` takes a list of chunks, which are strings or int64 arrays, and gives a vector for
        each; by default it is ``NgramEncoder()``. Distance is Euclidean.

        ``kind="auto"`` is ``"exact"`` up to 20,000 chunks and ``"ivfpq"`` beyond. That looks in
        ``probes`` of its lists and ranks what it finds by exact distance; more are slower and miss
        fewer neighbours.

        Either kind keeps every vector, at 4 bytes a dimension. To embed a corpus of ids with an
        encoder of text, pass ``embed=lambda chunks: encoder(tokenizer.batch_decode(chunks))``.
        """
        chunk_len = whole_number("chunk_len", chunk_len, 1)
        probes = whole_number("probes", probes, 1)
        if kind not in _KINDS:
            raise ValueError(f"kind must be one of {', '.join(map(repr, _KINDS))}, not {kind!r}.")
        embed = NgramEncoder() if embed is None else embed
        check_function(embed)
        items = Corpus.of(corpus)
        remedy = "Give a longer corpus, or a smaller chunk_len"
        items.require(2 * chunk_len, "a chunk with its continuation", remedy)
        count = len(items) // chunk_len - 1
        if kind == "ivfpq" and count < CODEBOOK:
            raise SourceError(
                f"kind='ivfpq' needs {CODEBOOK} chunks to train on, but the corpus has {count}.\n"
                "Pass kind='exact'."
            )
        load_faiss()  # Before the embedding, which may take hours.
        vectors = _vectors(items, chunk_len, count, embed, progress)
        approximate = kind == "ivfpq" or (kind == "auto" and count > _MOST_EXACT)
        searcher = Searcher(vectors, train_ivfpq(vectors) if approximate else None, probes)
        return cls._of(Contents(items, chunk_len, embed, searcher))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], embed: Callable[[list[Any]], Any] | None = None
    ) -> ChunkIndex:
        """Open a saved index. Its corpus and vectors are mapped; a text is read once to check it.

        The two encoders of this package are made again. Any other ``embed`` must be passed, and is
        refused if it does not give the saved vectors.
        """
        return cls._of(read_index(path, embed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index and its corpus to a folder that is new, empty, or holds an index."""
        write_index(path, self._contents)

    def __len__(self) -> int:
        return len(self._contents.searcher.vectors)

    def __repr__(self) -> str:
        return f"ChunkIndex(chunks={len(self)}, chunk_len={self.chunk_len}, kind={self.kind!r})"

    @property
    def chunk_len(self) -> int:
        """The characters or token ids in a chunk."""
        return self._contents.chunk_len

    @property
    def kind(self) -> str:
        """``"exact"`` or ``"ivfpq"``."""
        return self._contents.kind

    @functools.cached_property
    def corpus(self) -> Any:
        """What was indexed: the text, or a read-only array of the ids."""
        return self._contents.corpus.whole()

    def search(self, chunks: Sequence[Any], neighbors: int = 2) -> tuple[Array, Array]:
        """The offsets in ``corpus`` of each chunk's nearest chunks, and their squared distances.

        Both have the shape ``(len(chunks), neighbors)``, nearest first. If the index has fewer
        chunks than ``neighbors``, they have only that many columns, so every offset is a real one.
        """
        k = min(whole_number("neighbors", neighbors, 1), len(self))
        chunks = listed(chunks)
        of_text = self._contents.corpus.alphabet is not None
        for chunk in chunks:
            if isinstance(chunk, str) != of_text:
                raise TypeError(
                    f"the index is of {self._contents.corpus.unit}, so each chunk must be "
                    f"{'a string' if of_text else 'a row of ids'}, not {chunk!r:.80}."
                )
        if not chunks:
            return np.empty((0, k), np.int64), np.empty((0, k), np.float32)
        if not of_text:
            chunks = [token_ids("a chunk", chunk).astype(np.int64) for chunk in chunks]
        return self._nearest(chunks, k, Barred([np.empty(0, np.int64)], len(chunks), 0))

    def _nearest(self, chunks: list[Any], k: int, barred: Barred) -> tuple[Array, Array]:
        """A missing offset is -1."""
        searcher = self._contents.searcher
        queries = embedded(self._contents.embed, chunks, searcher.vectors.shape[1])
        rows, distances = searcher.nearest(queries, k, barred)
        return np.where(rows < 0, -1, rows * self.chunk_len), distances


def _vectors(corpus: Corpus, chunk_len: int, count: int, embed: Any, progress: bool) -> Array:
    vectors = np.empty((0, 0), np.float32)
    with progress_bar(progress, "Embedding", "chunks", count) as advance:
        for at in range(0, count, CHUNKS_PER_CALL):
            offsets = np.arange(at, min(at + CHUNKS_PER_CALL, count)) * chunk_len
            part = embedded(embed, corpus.chunks(offsets, chunk_len), vectors.shape[1] or None)
            if not at:
                vectors = np.empty((count, part.shape[1]), np.float32)
            vectors[at : at + len(part)] = part
            advance(len(part))
    return vectors
