"""Samples with their chunks' neighbours, as rows by number."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchkit._collate._arrays import gather
from batchkit._core._errors import SourceError, name_rows
from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena
from batchkit.sources._cut import CutReader
from batchkit.sources._reader import BuiltIn
from batchkit.text import Vocab
from batchkit.text._arrays import on_host

from ._corpus import windows
from ._folder import checksum
from ._labml import read_labml
from ._numbering import Numbering
from ._samples import Samples, open_samples

_ID, _BOOL = np.dtype(np.int64), np.dtype(bool)


class RetroDataset(BuiltIn):
    """The samples that ``build_dataset`` wrote to ``path``. Opening them needs only numpy.

    A row has ``src`` and ``tgt`` of shape ``(chunks * chunk_len,)`` and ``neighbors`` of shape
    ``(chunks, k, 2 * chunk_len)``, all int64, and a bool ``neighbor_mask`` of shape
    ``(chunks, k)``. That is False where no neighbour was found, and the ids there are 0.

    A character's id is its place in ``alphabet``, or what ``vocab`` gives for it: a
    ``bk.text.Vocab`` or a mapping of characters to ids.
    """

    __reader__: _Chunks

    def __init__(
        self, path: str | os.PathLike[str], vocab: Vocab | Mapping[str, int] | None = None
    ) -> None:
        self.__reader__ = _Chunks(open_samples(path), os.fspath(path), vocab)

    @classmethod
    def from_labml(
        cls,
        path: str | os.PathLike[str],
        vocab: Vocab | Mapping[str, int],
        *,
        drop_short: bool = False,
    ) -> RetroDataset:
        """Read the JSON of labml's RETRO tutorial, a list of ``[src, tgt, neighbours]``.

        Neighbours that are missing or empty, or hold their sample's own text, are masked. The
        tutorial may write a last sample that is one character short, which is a ``SourceError``
        unless ``drop_short`` leaves it out. The file has no offsets, so the dataset has none.
        """
        dataset = cls.__new__(cls)
        samples = read_labml(os.path.expanduser(path), drop_short)
        dataset.__reader__ = _Chunks(samples, os.fspath(path), vocab)
        return dataset

    @property
    def chunk_len(self) -> int:
        """The characters or token ids in a chunk."""
        return self.__reader__.samples.chunk_len

    @property
    def alphabet(self) -> str | None:
        """The characters of a text, each once; None for token ids.

        Those of the index come first, sorted, and then any that only a held-out text has. So all
        datasets of one index give a character of that index the same id.
        """
        return self.__reader__.samples.alphabet

    @property
    def offsets(self) -> Array | None:
        """Where each row starts in the corpus that it was cut from. None for labml's files."""
        samples = self.__reader__.samples
        return None if samples.folder is None else samples.offsets

    @property
    def neighbor_offsets(self) -> Array | None:
        """Where each neighbour starts in the index's corpus, or -1 where it is masked.

        The shape is ``(rows, chunks, k)``. None for labml's files.
        """
        samples = self.__reader__.samples
        return None if samples.folder is None else samples.neighbor_offsets

    def decode(self, ids: Any, mask: Any = None) -> Any:
        """The text of a row of ids, in any framework; for more axes, nested lists of texts.

        Where ``mask``, such as a batch's ``neighbor_mask``, is False, the text is empty. An id
        that stands for nothing, or for several characters, gives U+FFFD.
        """
        own = self.__reader__
        if own.numbering is None:
            raise TypeError(
                f"{own.name} holds token ids, not text. Decode them with their tokenizer."
            )
        array = on_host(ids, "ids")
        if not array.ndim or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"ids must be an array or a list of integers, not {ids!r:.200}.")
        if mask is not None and (mask := on_host(mask, "mask")).shape != array.shape[:-1]:
            raise ValueError(
                f"mask must have a value for each row of ids, so the shape {array.shape[:-1]}, "
                f"not {mask.shape}."
            )
        return own.numbering.decode(array, mask)


class _Chunks(CutReader):
    is_fixed = True
    _fields = ("src", "tgt", "neighbors", "neighbor_mask")

    def __init__(self, samples: Samples, name: str, vocab: Any) -> None:
        if samples.alphabet is None and vocab is not None:
            raise ValueError(f"{name} holds token ids, not text, so it takes no vocab.")
        self.samples, self.name = samples, name
        alphabet = samples.alphabet
        self.numbering = None if alphabet is None else Numbering(alphabet, vocab, name)
        self.length = len(samples.offsets)

    def describe(self) -> str:
        return f"{self.name!r}, rows={self.length}"

    def identity(self) -> str:
        ids = None if self.numbering is None else self.numbering.ids.tolist()
        return checksum(self.samples.fingerprint, ids)[:16]

    def _cut(self, rows: Array, arena: Arena, without: Collection[str] = ()) -> dict[str, Array]:
        samples = self.samples
        starts, found = samples.offsets[rows], samples.neighbor_offsets[rows]
        mask, width = found >= 0, 2 * samples.chunk_len
        batch = {}
        try:
            if starts.min(initial=0) < 0:
                raise IndexError
            span = found.shape[1] * samples.chunk_len
            own = gather(windows(samples.own, span + 1), starts, SCRATCH)
            for name, items in (("src", own[:, :-1]), ("tgt", own[:, 1:])):
                if name not in without:
                    batch[name] = self._numbered(items, arena)
            if "neighbors" not in without:
                items = gather(windows(samples.indexed, width), (found * mask).ravel(), SCRATCH)
                batch["neighbors"] = self._numbered(items.reshape(*found.shape, width), arena)
                if not mask.all():
                    batch["neighbors"][~mask] = 0
        except IndexError:
            raise SourceError(
                f"{self.name} is damaged: there is an offset outside the corpus, or a character "
                f"outside the alphabet, in {name_rows(rows)}.\nCopy or build it again."
            ) from None
        if "neighbor_mask" not in without:
            batch["neighbor_mask"] = arena.copy(mask, _BOOL)
        return batch

    def _numbered(self, items: Array, arena: Arena) -> Array:
        if self.numbering is not None and items.max(initial=0) >= len(self.numbering.ids):
            raise IndexError
        if self.numbering is None or self.numbering.is_plain:
            return arena.copy(items, _ID)
        # Any other mode copies the result once more.
        return self.numbering.ids.take(items, out=arena.empty(items.shape, _ID), mode="clip")
