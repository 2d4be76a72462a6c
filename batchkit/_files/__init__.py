"""Files wherever they are: finding them, reading them, and the cache of their pieces."""

from ._ahead import Ahead
from ._choose import NUMBERED, is_notes
from ._compression import PACKINGS, compression_of, unpacking
from ._faults import is_refused
from ._file import SMALL_FILE, File, LocalFile, Origin, read_whole, unreadable
from ._find import Listing, Paths, as_given, listed
from ._named import local_named, remote_named
from ._piece import SPAN, Decoded, Piece, Span
from ._pieces import Pieces
from ._rechecks import Rechecks
from ._secrets import shown
from ._splits import split_folders, training_names
from ._spool import table_on_disk
from ._storage import Storage
from ._threads import each, undisturbed

__all__ = [
    "NUMBERED",
    "PACKINGS",
    "SMALL_FILE",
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
    "Rechecks",
    "Span",
    "Storage",
    "as_given",
    "compression_of",
    "each",
    "is_notes",
    "is_refused",
    "listed",
    "local_named",
    "read_whole",
    "remote_named",
    "shown",
    "split_folders",
    "table_on_disk",
    "training_names",
    "undisturbed",
    "unpacking",
    "unreadable",
]
