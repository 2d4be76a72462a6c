"""Compressed files, told by their first bytes."""

from __future__ import annotations

import importlib
import io
import sys
from typing import BinaryIO

from batchkit._core._errors import SourceError

PACKINGS = ("", ".gz", ".bz2", ".xz", ".zst")
_MARKS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\x50\x2a\x4d\x18": "Zstandard",  # A frame to skip, with which pzstd starts.
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
}
_ANY_MARK = tuple(_MARKS)
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def compression_of(path: str, head: bytes) -> str | None:
    """The name of the compression of a file that starts with ``head``, if it has any."""
    if not head.startswith(_ANY_MARK):
        return None
    name = next(name for mark, name in _MARKS.items() if head.startswith(mark))
    if name == "Zstandard":
        try:
            importlib.import_module(_ZSTD)
        except ImportError as cause:
            raise SourceError(
                f"{path} is compressed with Zstandard, and {_ZSTD} cannot be imported.\n"
                "To install it: pip install backports.zstd"
            ) from cause
    return name


def unpacking(raw: BinaryIO, compression: str) -> io.BufferedIOBase:
    module = importlib.import_module(_ZSTD if compression == "Zstandard" else compression)
    more = {}
    if compression == "Zstandard":
        # Corpora are often written with zstd --long=31, which the default window refuses.
        more["options"] = {module.DecompressionParameter.window_log_max: 31}
    stream: io.BufferedIOBase = module.open(raw, **more)
    return stream
