"""Files wherever they are: finding them, reading them, and the cache of their pieces."""

from ._compression import PACKINGS, compression_of, unpacking
from ._file import File, LocalFile, read_whole
from ._find import Listing, Paths, entries_of
from ._pieces import SPAN, Decoded, Piece, Pieces, Span
from ._spool import Spool
from ._where import Where

__all__ = [
    "PACKINGS",
    "SPAN",
    "Decoded",
    "File",
    "Listing",
    "LocalFile",
    "Paths",
    "Piece",
    "Pieces",
    "Span",
    "Spool",
    "Where",
    "compression_of",
    "entries_of",
    "read_whole",
    "unpacking",
]
