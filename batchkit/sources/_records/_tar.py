"""WebDataset's tar shards as rows by number."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._kernels import has_kernel
from batchkit._core._tensors import Array
from batchkit._files import Paths, Storage

from .._file_rows import InFiles
from ._json_values import SHORT, loads, loads_short
from ._record_reader import RecordReader
from ._tar_file import Damaged, TarFile, Unsupported, members, split_name

IS_COMPILED = has_kernel("sources._records._tar_kernel")
if IS_COMPILED:
    from . import _tar_kernel

_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tzst")


def _text(data: bytes) -> str:
    return data.removeprefix(codecs.BOM_UTF8).decode()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": _text,
    "cls": lambda data: int(_text(data)),
    "json": loads,
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
    "msgpack": lambda data: msgpack.unpackb(data, strict_map_key=False),
}


def _decoder_of(field: str) -> Callable[[bytes], Any] | None:
    return _DECODERS.get(field.rpartition(".")[2])


def _decoders_of(field: str) -> tuple[Any, Any]:
    """For the kernel: one to try first on a short member, and the one that decides."""
    decode = _decoder_of(field)
    return loads_short if decode is loads else None, decode


class Tar(InFiles):
    """The samples in tar files, as WebDataset lays them out: ``7.jpg`` and ``7.cls`` form a row.

    ``path`` is a file, a folder, a glob, a URL or a list of those. A row is a dict of ``__key__``
    and a field for each member. Those that end in ``txt``, ``cls``, ``json``, ``npy`` or
    ``msgpack`` are decoded, and the others are bytes.

    Fields are in lower case, and a field that comes twice under one key starts a new row. Folders,
    hidden members and READMEs are left out. Archives that were joined with ``cat`` are all read. A
    member that cannot be decoded, such as an ``npy`` of objects, makes a bad row. Links, sparse
    members, members without an extension, dots in keys, and a sample whose members lie apart are a
    ``SourceError``.

    The fingerprint covers each member's name, size and first 512 bytes.

    >>> import io, tarfile, tempfile
    >>> import batchkit as bk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with tarfile.open(f"{folder}/0.tar", "w") as shard:
    ...         for name, data in ("cat.raw", b"..."), ("cat.cls", b"3"):
    ...             member = tarfile.TarInfo(name)
    ...             member.size = len(data)
    ...             shard.addfile(member, io.BytesIO(data))
    ...     bk.sources.Tar(folder)[0]
    {'__key__': 'cat', 'raw': b'...', 'cls': 3}
    """

    def __init__(
        self,
        path: Paths,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        storage = Storage(storage_options, cache_dir, cache_limit)
        self.__reader__ = _Samples(storage, storage.find(path, "tar", _SUFFIXES), TarFile)


class _Samples(RecordReader):
    _without_rows = ": no member has a name such as 'key.extension'"

    def _parse(self, records: list[bytes], rows: Sequence[int] | Array) -> list[Any]:
        made: list[Any] = [None] * len(records)
        if IS_COMPILED:
            with contextlib.suppress(Exception):  # `_sample` meets it again, and names the member.
                made = _tar_kernel.samples(records, _decoders_of, SHORT)
        if all(made):
            return made
        return [one or self._sample(record, row) for one, record, row in zip(made, records, rows)]

    def _sample(self, record: bytes, row: int) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        try:
            for name, _, at, size in members(lambda at, size: record[at : at + size], False):
                if parts := split_name(name):
                    sample["__key__"], field = parts
                    data = record[at : at + size]
                    decode = _decoder_of(field)
                    sample[field] = self._decoded(decode, data, name, row) if decode else data
            if not sample:
                raise Damaged("no member is there")
        except (Damaged, Unsupported) as cause:
            raise Unavailable(
                f"{self.place(row)} is not what was indexed ({cause}).\n"
                "Make the source again, and empty its cache if it has one."
            ) from None
        return sample

    def _decoded(self, decode: Callable[[bytes], Any], data: bytes, name: str, row: int) -> Any:
        try:
            return decode(data)
        except Exception as cause:  # The decoders' errors have no other base in common.
            # numpy's own subclass is for a shape in the header, which the bytes cannot fill.
            if type(cause) is MemoryError:
                raise
            problem = str(cause)[:200] or repr(cause)
        raise SourceError(
            f"{self.place(row)}: {name!r} cannot be decoded ({problem}).\n"
            "Mend or remove the member, or let the loader skip the row with max_errors."
        )
