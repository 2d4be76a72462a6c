"""Files wherever they are: finding them, reading them, and the cache of their pieces."""

from ._ahead import Ahead
from ._compression import PACKINGS, compression_of, unpacking
from ._file import File, LocalFile, Origin, read_whole
from ._find import CACHE_OF_DATASETS, Listing, Paths, as_given, entries_of
from ._named import local_named, remote_named
from ._piece import SPAN, Decoded, Piece, Span
from ._pieces import Pieces
from ._secrets import shown
from ._spool import table_on_disk
from ._storage import Storage
from ._threads import each, undisturbed

__all__ = [
    "CACHE_OF_DATASETS",
    "PACKINGS",
    "SPAN",
    "Ahead",
    "Decoded",
    "File",
    "Listing",
    "LocalFile",
    "Origin",
    "Paths",
    "Piece",
    "Pieces",
    "Span",
    "Storage",
    "as_given",
    "compression_of",
    "each",
    "entries_of",
    "local_named",
    "read_whole",
    "remote_named",
    "shown",
    "table_on_disk",
    "undisturbed",
    "unpacking",
]
