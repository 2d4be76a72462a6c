"""Where the tokens lie in a bare file, or in one of a format that describes itself."""

from __future__ import annotations

import io
import math
import re
import struct
import threading

import numpy as np

from batchkit._core._dtypes import DType
from batchkit._core._errors import SourceError
from batchkit._files import File, Span

from ._layout import START_BYTES, Index, Layout, Read, beside, name_of
from ._not_tokens import not_tokens, refuse_by_content, refuse_by_name

# MDS shards are found only to be refused by name.
SUFFIXES = (".bin", ".npy", ".ds", ".mds")

_NPY = b"\x93NUMPY"

_LLMC = struct.Struct("<iii")  # Magic number, version and count, at the start of 256 such numbers.
_LLMC_BYTES = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}

# litgpt and Megatron took these codes from fairseq.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LITGPT = struct.Struct("<7sQBQ")  # Mark, version, dtype, tokens.
_FAIRSEQ = struct.Struct("<9sQBQ")  # Mark, version, dtype, sequences.
_MEGATRON = struct.Struct("<9sQBQQ")  # Those, and the documents + 1.
_OTHER_INDEXES = {
    b"TNTIDX\0\0": (
        "Its index is of the kind 'lazy' or 'cached', in which fairseq adds 1 to each id and "
        "Megatron does not: write it again with --dataset-impl mmap."
    ),
    b"HUFFIDX\0\0": "It holds fairseq's Huffman codes: write it again with --dataset-impl mmap.",
}


def layout_of(file: File, given: DType | None, read: Read) -> Layout:
    """``given`` is the dtype that the user passed, which a file that states its own must have."""
    refuse_by_name(file)
    start, needed = read(file, 0, START_BYTES), given is None
    layout = _npy(file, start) or _llmc(file, start) or _litgpt(file, start)
    if layout is None:
        refuse_by_content(file, start, given is not None and given.itemsize == 1, read)
        layout = _indexed(file, needed, read) or _datatrove(file, needed, read)
    if layout is None:
        return _bare(file, given)
    # datatrove's files state only a width, and ids of four bytes are the same with a sign.
    is_width = name_of(file).endswith(".ds") and layout.dtype.itemsize == 4 and given == "i4"
    if given is not None and given.name != layout.dtype.name and not is_width:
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


def _bare(file: File, dtype: DType | None) -> Layout:
    if dtype is None:
        raise SourceError(
            f"{file.path} has no header that gives the dtype of its tokens.\n"
            "If it holds nothing but tokens, pass the one that they were written with, as in "
            "dtype='uint16'. If it came with an index, put that beside it."
        )
    if file.size % dtype.itemsize:
        raise SourceError(
            f"{file.path} has {file.size} bytes, which is no whole number of {dtype.name} tokens.\n"
            "Pass the dtype that they were written with; if this is it, the file was cut short."
        )
    return Layout(0, file.size // dtype.itemsize, dtype)


# numpy parses a header with `ast`, which in Python 3.11 can fail if two threads do so at once.
_parsing = threading.Lock()


def _npy(file: File, start: bytes) -> Layout | None:
    # By content, since some projects call their bare files .npy.
    if not start.startswith(_NPY):
        return None
    stream, npy = io.BytesIO(start), np.lib.format
    try:
        short = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        with _parsing:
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
        # Its other magic numbers are dates too, and their headers also end in zeros.
        if magic // 10_000 == 2024 and start[_LLMC_BYTES // 2 : _LLMC_BYTES] == bytes(512):
            raise not_tokens(
                file, "It holds llm.c's model, tokenizer or test questions: leave it out."
            )
        return None
    known, dtype = _LLMC_KINDS[magic]
    if version != known or count < 0:
        raise _damaged(file, f"it is llm.c's, with version {version} and {count} tokens")
    return Layout(_LLMC_BYTES, count, np.dtype(dtype))


def _litgpt(file: File, start: bytes) -> Layout | None:
    if not start.startswith(b"LITPKDS"):
        return None
    _, version, code, count = _LITGPT.unpack_from(start.ljust(_LITGPT.size, b"\0"))
    return Layout(_LITGPT.size, count, _coded(file, "litgpt's", version, code))


def _indexed(file: File, needed: bool, read: Read) -> Layout | None:
    """Megatron's and fairseq's. The index has each sequence's length, and then its offset."""
    stem, _, suffix = name_of(file).rpartition(".")
    index = beside(file, f"{stem}.idx", needed=needed) if suffix == "bin" else None
    if index is None:
        return None
    header = read(index, 0, _MEGATRON.size)
    for mark, mend in _OTHER_INDEXES.items():
        if header.startswith(mark):
            raise SourceError(f"the tokens of {file.path} cannot be read.\n{mend}")
    if not header.startswith(b"MMIDIDX\0\0"):
        return None
    _, version, code, sequences, picks = _MEGATRON.unpack(header.ljust(_MEGATRON.size, b"\0"))
    dtype = _coded(index, "Megatron's or fairseq's", version, code)
    # The two have the same mark and version, but never the same size.
    is_fairseq = index.size == _FAIRSEQ.size + 12 * sequences
    offsets = (_FAIRSEQ if is_fairseq else _MEGATRON).size + 4 * sequences
    offsets_end = offsets + 8 * sequences
    end = offsets_end + (0 if is_fairseq else 8 * picks)
    if index.size < end:
        raise _damaged(index, f"it is too short for its {sequences} sequences")
    if index.size == end + sequences and read(index, end, index.size).strip(b"\0"):
        raise SourceError(
            f"{file.path} is multimodal: its index gives some sequences another mode than text.\n"
            "Read those that you want with Megatron's IndexedDataset, and save them with np.save."
        )
    length = 0
    if sequences:
        # The sequences lie end to end, so the last one's length and offset give the total.
        last = read(index, offsets - 4, offsets) + read(index, offsets_end - 8, offsets_end)
        length, offset = struct.unpack("<iq", last)
        length += offset // dtype.itemsize
    # If the writer ended no document, each sequence is one, as it is to Megatron's GPTDataset.
    span = Span(index, offsets, end if picks > 1 else offsets_end)
    return Layout(0, length, dtype, Index(span, sequences, dtype.itemsize))


def _datatrove(file: File, needed: bool, read: Read) -> Layout | None:
    """Its index has the end of each document, and its metadata a token's bytes and their count."""
    name = name_of(file)
    if not name.endswith(".ds"):
        return None
    index, notes = (beside(file, f"{name}.{end}", needed=needed) for end in ("index", "metadata"))
    stated = re.match(rb".*\|([24])\r?\n(\d+)", read(notes, 0, START_BYTES)) if notes else None
    if index is not None and index.size % 8:
        raise _damaged(index, "it is datatrove's, and ends within a number")
    last = b"" if index is None else read(index, max(index.size - 8, 0), index.size)
    # An index that counts no token says nothing about the file.
    if index is None or not (length := int.from_bytes(last, "little")):
        return Layout(0, int(stated[2]), np.dtype(f"<u{int(stated[1])}")) if stated else None
    width = int(stated[1]) if stated else 4 if file.size > 2 * length else 2
    documents = Index(Span(index, 0, index.size), index.size // 8, 1)
    return Layout(0, length, np.dtype(f"<u{width}"), documents)


def _coded(file: File, whose: str, version: int, code: int) -> DType:
    if version != 1 or code not in _DTYPES:
        raise _damaged(file, f"it is {whose}, with version {version} and dtype code {code}")
    return np.dtype(_DTYPES[code])


def _damaged(file: File, problem: str) -> SourceError:
    return SourceError(
        f"the header of {file.path} cannot be read: {problem}.\n"
        "The file is damaged or of a newer format: copy it again, or read its tokens with the "
        "library that wrote it, and save them with np.save."
    )
