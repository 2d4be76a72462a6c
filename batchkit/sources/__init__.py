"""Where rows live: files, and sources made of other sources."""

from batchkit._core._names import publish as _publish

from ._arrow import Arrow
from ._cached import Cached
from ._combined import Concat, Mix, Subset
from ._interleave import Interleave
from ._jsonlines import JsonLines
from ._source import Source

__all__ = ["Arrow", "Cached", "Concat", "Interleave", "JsonLines", "Mix", "Source", "Subset"]
_publish(globals())
