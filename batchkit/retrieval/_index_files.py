"""What an index holds, and its form on disk."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._stored_folder import MANIFEST, Format, spot_checks
from batchkit._core._tensors import Array
from batchkit.sources._identity._fingerprint import probes

from ._corpus import Corpus
from ._embedding import Embed, check_function, embedded
from ._folder import RetrievalFolder, checksum, stored_alphabet
from ._huggingface import HuggingFaceEncoder
from ._ngrams import NgramEncoder
from ._search import Searcher, load_faiss

FORMAT = Format(
    "batchkit.retrieval.index",
    1,
    "a chunk index",
    "build and save it",
    {
        "chunk_len": 1,
        "corpus_length": 2,
        "dim": 1,
        "embed": dict,
        "probes": 1,
        "ivfpq_bytes": 0,
        "ivfpq_checksum": str,
        "fingerprint": str,
    },
)
# Of a vector's length. Another device or half precision stays well within it.
_TOLERANCE = 0.05


@dataclass
class Contents:
    corpus: Corpus
    chunk_len: int
    embed: Embed
    searcher: Searcher
    known_fingerprint: str | None = None

    @property
    def kind(self) -> str:
        return "exact" if self.searcher.ivfpq is None else "ivfpq"

    @property
    def arrays(self) -> dict[str, Array]:
        return {"corpus.npy": self.corpus.items, "vectors.npy": self.searcher.vectors}

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, int]]:
        return vars(self), spot_checks(self.arrays)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, int]]) -> None:
        # Maps reach a fresh worker as paths, and only Linux tells that a file has been replaced.
        vars(self).update(state[0])
        if spot_checks(self.arrays) != state[1]:
            raise SourceError(
                "another index has been saved in the folder that this one was loaded from.\n"
                "Load it again."
            )

    def fingerprint(self) -> str:
        """The same for indexes that find the same neighbours."""
        if self.known_fingerprint is None:
            searcher = self.searcher
            self.known_fingerprint = checksum(
                stored_alphabet(self.corpus.alphabet),
                self.corpus.items,
                self.chunk_len,
                searcher.vectors,
                *([] if searcher.ivfpq is None else [_serialized(searcher), searcher.probes]),
            )
        return self.known_fingerprint


def _serialized(searcher: Searcher) -> Array:
    if searcher.ivfpq is None:
        return np.empty(0, np.uint8)
    data: Array = load_faiss().serialize_index(searcher.ivfpq)
    return data


def write_index(path: str | os.PathLike[str], contents: Contents) -> None:
    folder, searcher = RetrievalFolder(path, FORMAT), contents.searcher
    ivfpq = _serialized(searcher)
    arrays = contents.arrays
    manifest = {
        "complete": True,
        "checks": spot_checks(arrays),
        "chunk_len": contents.chunk_len,
        "corpus_length": len(contents.corpus),
        "dim": searcher.vectors.shape[1],
        "embed": _described(contents.embed),
        "probes": searcher.probes,
        "ivfpq_bytes": len(ivfpq),
        "ivfpq_checksum": checksum(ivfpq),
        "fingerprint": contents.fingerprint(),
        "alphabet": stored_alphabet(contents.corpus.alphabet),
    }
    with folder.writing():
        if len(ivfpq):
            folder.write(manifest, {**arrays, "ivfpq.npy": ivfpq})
        else:
            folder.write(manifest, arrays)
            (folder.path / "ivfpq.npy").unlink(missing_ok=True)


def read_index(path: str | os.PathLike[str], embed: Embed | None) -> Contents:
    folder = RetrievalFolder(path, FORMAT)
    manifest = folder.complete_manifest()
    faiss = load_faiss()
    length, chunk_len = manifest["corpus_length"], manifest["chunk_len"]
    corpus = Corpus(folder.array("corpus.npy", (length,), "u"), folder.alphabet(manifest))
    vectors = folder.array("vectors.npy", (length // chunk_len - 1, manifest["dim"]), "f4")
    folder.verify(manifest, {"corpus.npy": corpus.items, "vectors.npy": vectors})
    if corpus.alphabet is not None and corpus.items.max() >= len(corpus.alphabet):
        raise folder.damaged("corpus.npy", "it has characters outside the alphabet")
    ivfpq = None
    if manifest["ivfpq_bytes"]:
        data = folder.array("ivfpq.npy", (manifest["ivfpq_bytes"],), "u1")
        # faiss trusts these bytes, and the rows that it finds are read with no further check.
        if checksum(data) != manifest["ivfpq_checksum"]:
            raise folder.damaged("ivfpq.npy", "its checksum differs")
        try:
            ivfpq = faiss.deserialize_index(data)
        except RuntimeError as cause:
            raise SourceError(
                f"faiss {faiss.__version__} cannot read {folder.path / 'ivfpq.npy'}: {cause}\n"
                "Upgrade faiss, or build the index again."
            ) from cause
        if ivfpq.ntotal != len(vectors):
            raise folder.damaged("ivfpq.npy", "it is of other vectors")
    embed = _made_again(folder, manifest) if embed is None else embed
    check_function(embed)
    searcher = Searcher(vectors, ivfpq, manifest["probes"])
    contents = Contents(corpus, chunk_len, embed, searcher, manifest["fingerprint"])
    _check_embed(folder, contents)
    return contents


def _described(embed: Embed) -> dict[str, str]:
    if type(embed) is NgramEncoder:
        return {"kind": "ngrams"}
    if type(embed) is HuggingFaceEncoder:
        return {"kind": "huggingface", "model": embed._name}
    return {"kind": "function", "name": getattr(embed, "__name__", type(embed).__name__)}


def _made_again(folder: RetrievalFolder, manifest: dict[str, Any]) -> Embed:
    match manifest["embed"]:
        case {"kind": "ngrams"}:
            return NgramEncoder(manifest["dim"])
        case {"kind": "huggingface", "model": str(model)}:
            return HuggingFaceEncoder(model)
        case {"kind": "function", "name": name}:
            raise SourceError(
                f"{folder.path} was built with embed={name}, and functions are not saved.\n"
                "Pass the same one: ChunkIndex.load(path, embed=...)."
            )
    raise folder.damaged(MANIFEST, "it has no valid 'embed'")


def _check_embed(folder: RetrievalFolder, contents: Contents) -> None:
    rows = np.array(probes(len(contents.searcher.vectors)))
    saved = contents.searcher.vectors[rows]
    chunks = contents.corpus.chunks(rows * contents.chunk_len, contents.chunk_len)
    made = embedded(contents.embed, chunks, None)
    if made.shape != saved.shape or not (
        np.linalg.norm(made - saved) <= _TOLERANCE * np.linalg.norm(saved)
    ):
        raise SourceError(
            f"{contents.embed!r:.200} does not give the vectors that are saved in {folder.path}.\n"
            "Pass the embed that the index was built with, or build it again."
        )
