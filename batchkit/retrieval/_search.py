"""The nearest of many vectors, by faiss."""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import require
from batchkit._core._tensors import Array

CODEBOOK = 16  # Codes of 4 bits, which faiss scans in SIMD registers.
_CANDIDATES_PER_NEIGHBOR = 16
_TRAINING_POINTS_PER_LIST = 64
_CELLS = 1 << 22  # The most candidates that are held at once.
_ROWS = 1 << 16
_HOME = os.getpid()


def load_faiss() -> Any:
    faiss = require("faiss", "ChunkIndex", pip="faiss-cpu")
    if os.getpid() != _HOME:
        # OpenMP's threads do not survive a fork, and a child would wait for them for ever. The
        # count belongs to the calling thread, so it is set on each use.
        faiss.omp_set_num_threads(1)
    return faiss


def train_ivfpq(vectors: Array) -> Any:
    faiss = load_faiss()
    count, dim = vectors.shape
    lists = min(round(2 * math.sqrt(count)), count)
    group = 2 if dim <= 128 else 4
    codes = -(-dim // group)
    width = codes * group
    index = faiss.IndexIVFPQFastScan(faiss.IndexFlatL2(width), width, lists, codes, 4)
    # Otherwise faiss prints warnings about small corpora, which re-ranking makes harmless.
    index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1
    # From the raw bits, whose stream numpy promises to keep.
    order = np.argsort(np.random.PCG64(0).random_raw(count), kind="stable")
    index.train(_widened(vectors[np.sort(order[: lists * _TRAINING_POINTS_PER_LIST])], width))
    for at in range(0, count, _ROWS):
        index.add(_widened(vectors[at : at + _ROWS], width))
    return index


def _widened(vectors: Array, width: int) -> Array:
    missing = width - vectors.shape[1]
    return np.pad(vectors, [(0, 0), (0, missing)]) if missing else vectors


class Barred(NamedTuple):
    """Query ``i`` gets none of ``rows[i // group]``, which rise. Most have up to ``usual``."""

    rows: list[Array]
    group: int
    usual: int


class Searcher:
    """Exact, or with an ``ivfpq`` index that proposes candidates from ``probes`` of its lists."""

    def __init__(self, vectors: Array, ivfpq: Any, probes: int) -> None:
        self.vectors = np.ascontiguousarray(vectors)
        self.ivfpq = ivfpq
        self.probes = probes

    def nearest(self, queries: Array, k: int, barred: Barred) -> tuple[Array, Array]:
        """The rows of each query's ``k`` nearest, and their squared distances.

        Where fewer than ``k`` exist that are not barred, the rest are -1 and infinity.
        """
        count = len(self.vectors)
        rows = np.full((len(queries), k), -1, np.int64)
        distances = np.full(rows.shape, np.inf, np.float32)
        lost = np.repeat(list(map(len, barred.rows)), barred.group)
        firsts = np.arange(len(queries)) // barred.group * count
        keys = np.concatenate([*(own + n * count for n, own in enumerate(barred.rows)), [2**62]])
        possible = np.minimum(k, count - lost)
        wanting = np.flatnonzero(possible)
        tries, most = self._widening(), int(lost.max(initial=0))
        width = min(count, k * _CANDIDATES_PER_NEIGHBOR + min(most, barred.usual))
        step = max(1, _CELLS // width)
        # Copies of a much repeated text may take up all the candidates. After the first try, each
        # group that still wants some is searched by itself, without its barred rows.
        sifts = most > barred.usual
        for attempt, probes in enumerate(tries[:sifts] + tries):
            alone = sifts and attempt > 0
            parts = wanting // barred.group if alone else np.arange(len(wanting)) // step
            for part in filter(len, np.split(wanting, np.flatnonzero(np.diff(parts)) + 1)):
                asked = queries[part]
                without = barred.rows[part[0] // barred.group] if alone else None
                found = self._propose(asked, width, probes, without)
                own_keys = found + firsts[part, None]
                found[keys[keys.searchsorted(own_keys)] == own_keys] = -1
                found, exact = self._ranked(asked, found)
                rows[part, :width], distances[part, :width] = found[:, :k], exact[:, :k]
            wanting = wanting[(rows[wanting] >= 0).sum(1) < possible[wanting]]
        return rows, distances

    def _widening(self) -> list[int | None]:
        """How many lists to look in at each try. The last try, None, is exact."""
        tries: list[int | None] = []
        if self.ivfpq is not None:
            tries.append(probes := min(self.probes, self.ivfpq.nlist))
            while (probes := probes * 4) < self.ivfpq.nlist:
                tries.append(probes)
        return [*tries, None]

    def _propose(self, queries: Array, width: int, probes: int | None, without: Any) -> Array:
        faiss = load_faiss()
        if probes is not None:
            only = None if without is None else faiss.IDSelectorNot(faiss.IDSelectorBatch(without))
            settings = faiss.SearchParametersIVF(nprobe=probes, sel=only)
            _, rows = self.ivfpq.search(_widened(queries, self.ivfpq.d), width, params=settings)
        elif without is None:
            _, rows = faiss.knn(queries, self.vectors, width)
        else:
            allowed = np.delete(np.arange(len(self.vectors)), without)
            _, rows = faiss.knn(queries, self.vectors[allowed], width)
            rows = np.append(allowed, -1)[rows]
        return np.asarray(rows)

    def _ranked(self, queries: Array, rows: Array) -> tuple[Array, Array]:
        """Candidates in the order of their exact distances, and among equals of their rows."""
        faiss = load_faiss()
        # faiss gives -1 where it found too few. As a row, that would be the last one.
        unusable = rows < 0
        rows[unusable] = 0
        distances = np.empty(rows.shape, np.float32)
        pointers = map(faiss.swig_ptr, (distances, queries, self.vectors, rows))
        faiss.fvec_L2sqr_by_idx(*pointers, queries.shape[1], *rows.shape)
        rows[unusable], distances[unusable] = -1, np.inf
        order = np.lexsort((rows, distances))
        return np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)
