"""Where the tokens lie in a bare file, or in one of numpy's, llm.c's or Megatron's."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError, Unavailable
from batchkit._core._stored_folder import MANIFEST
from batchkit._files import File

from .._cached._samples import FORMAT, INDEX, SAMPLES

# Gives the bytes of a file from a start to a stop, or to its end.
Read: TypeAlias = Callable[[File, int, int], bytes]

_START_BYTES = 1 << 12  # Enough for the header of any .npy file of integers.
_NPY = b"\x93NUMPY"

_LLMC = struct.Struct("<iii")  # Magic number, version and count, at the start of 256 such numbers.
_LLMC_BYTES = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}

_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Mark, version, dtype, sequences, documents + 1.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

# Any bytes can be read as bare tokens, so the files that are often given by mistake are refused.
_UNPACK = "Unpack it first: tokens are read in place, by their position."
_TOKENISE = "Open it as a source, tokenise that with bk.sources.Cached, and pass the result."
_NOT_TOKENS = {
    **dict.fromkeys([".gz", ".zst", ".xz", ".bz2", ".zip", ".npz", ".tar"], _UNPACK),
    **dict.fromkeys([".txt", ".csv", ".json", ".jsonl", ".parquet", ".arrow"], _TOKENISE),
    **dict.fromkeys([".pt", ".pth", ".safetensors"], "Save its tokens with np.save."),
    ".idx": "Pass the .bin file that lies beside it.",
}
_NOT_TOKENS_BY_START = {
    b"version https://git-lfs": "It is a Git LFS pointer: fetch the file with git lfs pull.",
    b"PK\x03\x04": "It is a zip archive, as torch.save writes: save its tokens with np.save.",
}


class Layout(NamedTuple):
    """A file holds ``length`` tokens of ``dtype`` from byte ``start`` on."""

    start: int
    length: int
    dtype: DType

    def byte(self, token: int) -> int:
        return self.start + token * self.dtype.itemsize


def layout_of(file: File, given: DType | None, read: Read) -> Layout:
    """``given`` is the dtype that the user passed, which a file that states its own must have."""
    start = read(file, 0, _START_BYTES)
    mends = [mend for end, mend in _NOT_TOKENS.items() if file.path.lower().endswith(end)]
    mends += [mend for mark, mend in _NOT_TOKENS_BY_START.items() if start.startswith(mark)]
    if _is_of_cached_rows(file, read):
        mends.append("It holds cached rows: pass bk.sources.Cached(None, path=folder) instead.")
    if mends:
        raise SourceError(f"{file.path} is not a file of tokens.\n{mends[0]}")
    layout = _npy(file, start) or _llmc(file, start) or _megatron(file, given, read)
    if layout is None:
        return _bare(file, given)
    if given is not None and given.name != layout.dtype.name:
        raise SourceError(
            f"{file.path} holds {layout.dtype.name} tokens, but dtype is {given.name}.\n"
            "Leave dtype out: only bare files need it."
        )
    if (size := layout.byte(layout.length)) != file.size:
        raise SourceError(
            f"{file.path} should have {size} bytes for its {layout.length} tokens, but has "
            f"{file.size}.\nIt was cut short or added to: copy or write it again."
        )
    return layout


def _is_of_cached_rows(file: File, read: Read) -> bool:
    """The files of ``Cached(path=)`` end in .bin too."""
    if not file.path.endswith((SAMPLES, INDEX)):
        return False
    try:
        manifest = file.sibling(MANIFEST)
    except Unavailable:
        return False
    return manifest is not None and FORMAT.name.encode() in read(manifest, 0, _START_BYTES)


def _bare(file: File, dtype: DType | None) -> Layout:
    if dtype is None:
        raise SourceError(
            f"{file.path} has no header that gives the dtype of its tokens.\n"
            "Pass the one that they were written with, as in dtype='uint16'."
        )
    if file.size % dtype.itemsize:
        raise SourceError(
            f"{file.path} has {file.size} bytes, which is no whole number of {dtype.name} tokens.\n"
            "Pass the dtype that they were written with; if this is it, the file was cut short."
        )
    return Layout(0, file.size // dtype.itemsize, dtype)


def _npy(file: File, start: bytes) -> Layout | None:
    # By content, since some projects call their bare files .npy.
    if not start.startswith(_NPY):
        return None
    stream, npy = io.BytesIO(start), np.lib.format
    try:
        short = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
    except Exception as cause:  # The header's parser has errors of many types.
        raise _damaged(file, f"{cause!s:.200}") from cause
    if dtype.kind not in "iu":
        raise SourceError(
            f"{file.path} holds {dtype!s:.80}, where token ids are needed.\n"
            "Save one array of integers, such as np.concatenate(documents).astype('uint32')."
        )
    if not dtype.isnative:
        raise SourceError(
            f"{file.path} has the byte order of another kind of machine.\n"
            f"Save np.load(path).astype('{dtype.name}')."
        )
    if by_columns and sum(size > 1 for size in shape) > 1:
        raise SourceError(
            f"{file.path} is in Fortran order, so the tokens of its rows are not side by side.\n"
            "Save np.ascontiguousarray(tokens)."
        )
    return Layout(stream.tell(), math.prod(shape), dtype)


def _llmc(file: File, start: bytes) -> Layout | None:
    magic, version, count = _LLMC.unpack_from(start.ljust(_LLMC.size, b"\0"))
    if magic not in _LLMC_KINDS:
        return None
    known, dtype = _LLMC_KINDS[magic]
    if version != known or count < 0:
        raise _damaged(file, f"it is llm.c's, with version {version} and {count} tokens")
    return Layout(_LLMC_BYTES, count, np.dtype(dtype))


def _megatron(file: File, given: DType | None, read: Read) -> Layout | None:
    name = file.path.rpartition("/")[2]
    try:
        index = file.sibling(name[: -len("bin")] + "idx") if name.endswith(".bin") else None
    except Unavailable:
        # Behind a signed URL, a store refuses to say whether another file exists.
        if given is None:
            raise
        return None
    if index is None:
        return None
    size = _MEGATRON_HEADER.size
    header = read(index, 0, size)
    if not header.startswith(_MEGATRON):
        return None
    _, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header.ljust(size, b"\0"))
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise _damaged(index, f"it is Megatron's, with version {version} and dtype code {code}")
    if index.size < size + 12 * sequences:
        raise _damaged(index, f"it is too short for its {sequences} sequences")
    dtype, end = np.dtype(_MEGATRON_DTYPES[code]), 0
    if sequences:
        # The sequences lie end to end, so the last one's length and offset give the total.
        lengths_end, offsets_end = size + 4 * sequences, size + 12 * sequences
        last = read(index, lengths_end - 4, lengths_end) + read(index, offsets_end - 8, offsets_end)
        length, offset = struct.unpack("<iq", last)
        end = offset + length * dtype.itemsize
    return Layout(0, end // dtype.itemsize, dtype)


def _damaged(file: File, problem: str) -> SourceError:
    return SourceError(
        f"the header of {file.path} cannot be read: {problem}.\n"
        "The file is damaged or of a newer format: copy it again, or save its tokens with np.save."
    )
