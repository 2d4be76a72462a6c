"""Where rows live: files, and sources made of other sources."""

from batchkit._core._names import publish as _publish

from ._arrow import Arrow
from ._cached import Cached
from ._combined import Concat, Mix, Subset
from ._folder import Folder
from ._interleave import Interleave
from ._jsonlines import JsonLines
from ._source import Source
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
    "Subset",
    "Tar",
    "Tokens",
]
_publish(globals())
