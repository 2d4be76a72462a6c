"""Cutting a corpus into samples, and fetching the neighbours of their chunks."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._errors import StateError, name_type
from batchkit._core._progress_bar import progress_bar
from batchkit._core._stored_folder import spot_checks
from batchkit._core._tensors import Array

from ._copies import Copies
from ._corpus import Corpus
from ._dataset import RetroDataset
from ._folder import RetrievalFolder, checksum, stored_alphabet
from ._index import ChunkIndex
from ._samples import FORMAT, NEIGHBORS
from ._search import Barred

# faiss's rounding may depend on the batch, so a build that is continued must keep to the same ones.
_CHUNKS_PER_SEARCH = 4096
_NUMBERS = ("chunk_len", "chunks_per_sample", "skip_range", "neighbors", "seed")
_CONTENTS = {"index": "another index", "held_out": "another corpus"}


def build_dataset(
    index: ChunkIndex,
    path: str | os.PathLike[str],
    *,
    corpus: Any = None,
    chunks_per_sample: int = 32,
    skip_range: int = 8,
    neighbors: int = 2,
    seed: int = 0,
    progress: bool = True,
) -> RetroDataset:
    """Write samples and their chunks' nearest ``neighbors`` to the folder ``path``, and open it.

    A sample is ``chunks_per_sample`` chunks and one more item. Before each, a random 0 to
    ``skip_range - 1`` items are skipped. The samples are cut from ``corpus``, a held-out text or
    row of ids, and by default from the index's own. No neighbour overlaps its own sample, nor
    any other passage of two chunks' length that the sample has too.

    The same call continues a build that was interrupted, to the same result, and only opens one
    that is finished. If the folder was begun with other arguments, it raises ``StateError``.

    The skips keep samples from lining up with the index's chunks. Overlap is also found if
    ``corpus`` is a part of the index's corpus, contains it, or shares a chunk or more with its
    start or its end. Work is saved after about every 4,096 chunks.
    """
    if not isinstance(index, ChunkIndex):
        raise TypeError(
            f"index must be a ChunkIndex, not a {name_type(type(index))}. "
            "Make one with ChunkIndex.build(corpus) or ChunkIndex.load(path)."
        )
    settings: dict[str, Any] = {
        "chunk_len": index.chunk_len,
        "chunks_per_sample": whole_number("chunks_per_sample", chunks_per_sample, 1),
        "skip_range": whole_number("skip_range", skip_range, 1),
        "neighbors": whole_number("neighbors", neighbors, 1),
        "seed": whole_number("seed", seed),
    }
    folder = RetrievalFolder(path, FORMAT)
    build = _Build(index, _held_out(index, corpus), settings, folder)
    # A finished folder is only read, since it may be read-only.
    if not build.checked(folder.manifest())["complete"]:
        with folder.writing() as found:
            build.finish(build.checked(found), progress)
    return RetroDataset(folder.path)


def _held_out(index: ChunkIndex, given: Any) -> Corpus | None:
    if given is None:
        return None
    indexed = index._contents.corpus
    corpus = Corpus.of(given, indexed.alphabet or "")
    if corpus.unit != indexed.unit:
        raise TypeError(f"the index is of {indexed.unit}, but corpus is of {corpus.unit}.")
    same = corpus.alphabet == indexed.alphabet and np.array_equal(corpus.items, indexed.items)
    return None if same else corpus


def sample_offsets(length: int, span: int, skip_range: int, seed: int) -> Array:
    """Where the samples start, in a corpus that is longer than their ``span``."""
    # From the raw bits, whose stream numpy promises to keep.
    draws = np.random.PCG64(seed).random_raw(length // span)
    skips = (draws % np.uint64(min(skip_range, 2**63))).clip(0, length).astype(np.int64)
    skips[0] = int(draws[0]) % min(skip_range, length - span)  # Chance must not leave no sample.
    offsets = np.cumsum(skips) + span * np.arange(len(skips))
    fitting: Array = offsets[offsets + span < length]
    return fitting


class _Build:
    def __init__(
        self,
        index: ChunkIndex,
        held_out: Corpus | None,
        settings: dict[str, Any],
        folder: RetrievalFolder,
    ) -> None:
        self._index, self._folder = index, folder
        self._indexed = indexed = index._contents.corpus
        self._corpus = corpus = indexed if held_out is None else held_out
        self._chunks, self._k = settings["chunks_per_sample"], settings["neighbors"]
        self._span = self._chunks * index.chunk_len
        needer = f"a sample of {self._chunks} chunks of {index.chunk_len} with its last target"
        corpus.require(self._span + 1, needer, "Give a longer corpus, or fewer chunks_per_sample")
        self._offsets = sample_offsets(
            len(corpus), self._span, settings["skip_range"], settings["seed"]
        )
        self._shape = (len(self._offsets), self._chunks, self._k)
        alphabet = stored_alphabet(corpus.alphabet)
        self._fresh = {
            "complete": False,
            "samples": len(self._offsets),
            "done": 0,
            **settings,
            "corpus_length": len(indexed),
            "held_out_length": 0 if held_out is None else len(held_out),
            "index": index._contents.fingerprint(),
            "held_out": "" if held_out is None else checksum(alphabet, held_out.items),
            "fingerprint": "",
            "alphabet": alphabet,
        }

    def checked(self, found: dict[str, Any] | None) -> dict[str, Any]:
        """The manifest to go on from."""
        if found is None:
            return self._fresh
        fresh = self._fresh
        changes = [
            f"{key}={found[key]} (now {fresh[key]})" for key in _NUMBERS if found[key] != fresh[key]
        ]
        changes += [what for key, what in _CONTENTS.items() if found[key] != fresh[key]]
        if changes:
            state = "built" if found["complete"] else "begun"
            raise StateError(
                f"{self._folder.path} was {state} with {' and '.join(changes)}.\n"
                "Pass the same arguments as then, give another path, or remove the folder."
            )
        return found

    def finish(self, manifest: dict[str, Any], progress: bool) -> None:
        if manifest["complete"]:
            return
        folder, total, done = self._folder, len(self._offsets), manifest["done"]
        arrays = {"corpus.npy": self._indexed.items, "offsets.npy": self._offsets}
        # A corpus that is not truly held out must not leak either.
        shift: int | None = 0
        if self._corpus is not self._indexed:
            arrays["held_out.npy"] = self._corpus.items
            shift = self._corpus.offset_in(self._indexed, self._index.chunk_len)
        checks = spot_checks(arrays)
        if not done:
            unknown = np.broadcast_to(np.int64(-1), self._shape)
            folder.write({**manifest, "checks": checks}, {**arrays, NEIGHBORS: unknown})
        written = folder.array(NEIGHBORS, self._shape, "i8")
        if done:
            kept = {name: folder.array(name, array.shape, "") for name, array in arrays.items()}
            folder.verify(manifest, {**kept, NEIGHBORS: written[:done]})
        length = self._index.chunk_len
        copies = Copies(self._indexed.items, length, min(2 * length, self._span + 1))
        step = max(1, _CHUNKS_PER_SEARCH // self._chunks)
        with progress_bar(progress, "Finding neighbours", "samples", total, done) as advance:
            for at in range(done, total, step):
                found = self._neighbors(self._offsets[at : at + step], shift, copies)
                folder.write_rows(NEIGHBORS, at, found)
                done = at + len(found)
                checks |= spot_checks({NEIGHBORS: written[:done]})
                folder.write(manifest := {**manifest, "done": done, "checks": checks})
                advance(len(found))
        digest = checksum(manifest["alphabet"], manifest["chunk_len"], *arrays.values(), written)
        folder.write({**manifest, "complete": True, "fingerprint": digest})

    def _neighbors(self, offsets: Array, shift: int | None, copies: Copies) -> Array:
        length = self._index.chunk_len
        starts = (offsets[:, None] + np.arange(0, self._span, length)).ravel()
        own = [
            copies.chunks(
                self._corpus.items[at : at + self._span + 1], None if shift is None else at + shift
            )
            for at in offsets.tolist()
        ]
        chunks = self._corpus.chunks(starts, length)
        found, _ = self._index._nearest(
            chunks, self._k, Barred(own, self._chunks, self._chunks + 2)
        )
        return found.reshape(len(offsets), self._chunks, self._k)
