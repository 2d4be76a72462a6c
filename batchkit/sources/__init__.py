"""Where rows live: files, and sources made of other sources."""

from ._arrow import Arrow
from ._cached import Cached
from ._combined import Concat, Mix, Subset
from ._folder import Folder
from ._interleave import Interleave
from ._jsonlines import JsonLines
from ._source import Source
from ._streams import Streams
from ._tar import Tar
from ._tokens import Tokens

__all__ = [
    "Arrow",
    "Cached",
    "Concat",
    "Folder",
    "Interleave",
    "JsonLines",
    "Mix",
    "Source",
    "Streams",
    "Subset",
    "Tar",
    "Tokens",
]

# The modules that other packages may import.
_OFFERS = """
    _arrow _arrow_chunks _arrow_file _combined _cut _epochs _fingerprint _interleave _jsonlines
    _lane_rows _making _mixing _piece_map _read _recognise _row_checksum _shards _source
    _stream_reader _streams _text_file _token_ids _wrapped
"""
