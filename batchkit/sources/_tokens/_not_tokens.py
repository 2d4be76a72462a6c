"""Any bytes can be read as bare tokens, so the files that are given by mistake are refused here."""

from __future__ import annotations

import re

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._stored_folder import MANIFEST
from batchkit._files import File, is_notes

from .._cached._samples import FORMAT, INDEX, SAMPLES
from .._other_formats import refuse_other_format
from ._layout import START_BYTES, Read, beside, name_of

_UNPACK = "Unpack it first: tokens are read in place, by their position."
_TOKENISE = "Open it as a source, tokenise that with bk.sources.Cached, and pass the result."
_SAVE = "Load its tokens, and save them with np.save."
_LITDATA = (
    "It is a chunk of litdata's, which holds offsets as well: read its rows with litdata's "
    "StreamingDataset, and save their tokens with np.save."
)
_MDS = (
    "It is an MDS shard, which holds offsets and columns as well: pass "
    "streaming.LocalDataset(folder) as a source of documents, or save its tokens with np.save."
)

# Of a name in lower case. The first that matches counts.
_BY_NAME = {
    r"\.mds(\.\w+)?$": _MDS,
    r"^chunk-\d+-\d+\.zstd(:\d+)?\.bin$": _LITDATA,
    r"\.(gz|zstd?|xz|bz2|lz4|zip|npz|tar|tgz)$": _UNPACK,
    r"\.(txt|csv|json|jsonl|parquet|arrow)$": _TOKENISE,
    r"\.(pt|pth|safetensors|pkl|pickle|h5|hdf5|tfrecords?)$": _SAVE,
    r"\.idx$": "Pass the .bin file that lies beside it.",
    r"\.ds\.(index|loss|metadata)$": "Pass the .ds file that lies beside it.",
}
_BY_START = {
    b"version https://git-lfs": "It is a Git LFS pointer: fetch the file with git lfs pull.",
    b"PK\x03\x04": f"It is a zip archive, as torch.save writes. {_SAVE}",
    b"\x80\x02\x8a\x0al\xfc\x9cF": f"It was written by torch.save. {_SAVE}",
    b"\x89HDF\r\n\x1a\n": f"It is an HDF5 file. {_SAVE}",
    b"\x28\xb5\x2f\xfd": f"It is compressed with Zstandard. {_UNPACK}",
    b"MMIDIDX\0\0": "It is an index: pass the .bin file that it belongs to.",
    b"LDFZ01\0\0": _LITDATA,
}


def refuse_by_name(file: File) -> None:
    name = name_of(file).lower()
    for pattern, mend in _BY_NAME.items():
        if re.search(pattern, name):
            raise not_tokens(file, mend)
    if name.endswith(".npy") and is_notes(name):
        raise not_tokens(file, "It is an order of rows that Megatron has cached: leave it out.")


def refuse_by_content(file: File, start: bytes, is_bytes: bool, read: Read) -> None:
    """For a file in none of the known formats. With ``is_bytes``, any text is tokens."""
    mends = (mend for mark, mend in _BY_START.items() if start.startswith(mark))
    if mend := next(mends, None) or _by_offsets(file, start, read) or _by_manifest(file, read):
        raise not_tokens(file, mend)
    if not is_bytes and not start.startswith(b"\xff" * 4):  # Arrow's mark is a token too.
        refuse_other_format(file.path, start)


def not_tokens(file: File, mend: str) -> SourceError:
    return SourceError(f"{file.path} is not a file of tokens.\n{mend}")


def _by_offsets(file: File, start: bytes, read: Read) -> str | None:
    """litdata and MDS write a count of rows, then the offset of each, and that of their end."""
    words = np.frombuffer(start, "<u4", len(start) // 4).astype(np.int64)
    if len(words) < 3 or not words[0]:
        return None
    header, offsets = 4 * (int(words[0]) + 2), words[1 : words[0] + 2]
    if not header <= offsets[0] <= offsets[-1] <= file.size or (np.diff(offsets) < 0).any():
        return None
    if offsets[0] > header:
        return _MDS if read(file, header, header + 9) == b'{"column_' else None
    end = int.from_bytes(read(file, header - 4, header), "little")
    has_arrow_rows = read(file, file.size - 8, file.size) == b"LDARW01\0"
    return _LITDATA if end == file.size or has_arrow_rows else None


def _by_manifest(file: File, read: Read) -> str | None:
    """Files that end in .bin, and that only the manifest of their folder gives away."""

    def says(manifest: str, text: str) -> bool:
        found = beside(file, manifest, needed=False)
        return found is not None and text.encode() in read(found, 0, START_BYTES)

    name = name_of(file)
    if name.endswith((SAMPLES, INDEX)) and says(MANIFEST, FORMAT.name):
        return "It holds cached rows: pass bk.sources.Cached(None, path=folder) instead."
    if re.fullmatch(r"chunk-\d+-\d+.*\.bin", name) and says("index.json", '"chunk_bytes"'):
        return _LITDATA
    return None
