"""The arrays of a RETRO dataset, and their form on disk."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from batchkit._core._errors import SourceError
from batchkit._core._stored_folder import MANIFEST, Format
from batchkit._core._tensors import Array

from ._folder import RetrievalFolder

NEIGHBORS = "neighbor_offsets.npy"
FORMAT = Format(
    "batchkit.retrieval.dataset",
    1,
    "a RETRO dataset",
    "call build_dataset",
    {
        "samples": 1,
        "done": 0,
        "chunk_len": 1,
        "chunks_per_sample": 1,
        "skip_range": 1,
        "neighbors": 1,
        "seed": 0,
        "corpus_length": 2,
        "held_out_length": 0,
        "index": str,
        "held_out": str,
        "fingerprint": str,
    },
)


@dataclass(frozen=True)
class Samples:
    """``offsets`` lead into ``own``, and ``neighbor_offsets``, -1 for none, into ``indexed``.

    ``folder`` is None where the arrays are in memory, and the offsets mean nothing to the user.
    """

    own: Array
    offsets: Array
    indexed: Array
    neighbor_offsets: Array
    chunk_len: int
    alphabet: str | None
    fingerprint: str
    folder: RetrievalFolder | None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.folder is None:
            return Samples, tuple(vars(self).values())
        return open_samples, (str(self.folder.path), self.fingerprint)


def open_samples(path: str | os.PathLike[str], fingerprint: str | None = None) -> Samples:
    folder = RetrievalFolder(path, FORMAT)
    manifest = folder.complete_manifest()
    if fingerprint not in (None, manifest["fingerprint"]):
        raise SourceError(
            f"{folder.path} holds another dataset than when it was opened.\nOpen it again."
        )
    count, chunks, k = manifest["samples"], manifest["chunks_per_sample"], manifest["neighbors"]
    arrays = {
        "corpus.npy": folder.array("corpus.npy", (manifest["corpus_length"],), "u"),
        "offsets.npy": folder.array("offsets.npy", (count,), "i8"),
        NEIGHBORS: folder.array(NEIGHBORS, (count, chunks, k), "i8"),
    }
    if manifest["held_out_length"]:
        arrays["held_out.npy"] = folder.array("held_out.npy", (manifest["held_out_length"],), "u")
    folder.verify(manifest, arrays)
    own, chunk_len = arrays.get("held_out.npy", arrays["corpus.npy"]), manifest["chunk_len"]
    if chunks * chunk_len >= len(own) or 2 * chunk_len > manifest["corpus_length"]:
        raise folder.damaged(MANIFEST, "its 'chunk_len' is too long for the corpus")
    return Samples(
        own,
        arrays["offsets.npy"],
        arrays["corpus.npy"],
        arrays[NEIGHBORS],
        chunk_len,
        folder.alphabet(manifest),
        manifest["fingerprint"],
        folder,
    )
