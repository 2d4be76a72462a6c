"""Where rows live: files, and sources made of other sources."""

import importlib as _importlib
import typing as _typing

__all__ = [
    "Arrow",
    "Cached",
    "Chunked",
    "Concat",
    "Folder",
    "Interleave",
    "JsonLines",
    "Mix",
    "Records",
    "Source",
    "Streams",
    "Subset",
    "TFRecord",
    "Tar",
    "Tokens",
]

if _typing.TYPE_CHECKING:
    from ._cached._cached import Cached
    from ._chunked._chunked import Chunked
    from ._combined import Concat, Subset
    from ._folder import Folder
    from ._mix._mix import Mix
    from ._records._jsonlines import JsonLines
    from ._records._records import Records
    from ._records._tar import Tar
    from ._source import Source
    from ._streams._interleave import Interleave
    from ._streams._streams import Streams
    from ._tables._arrow import Arrow
    from ._tfrecord._tfrecord import TFRecord
    from ._tokens._tokens import Tokens
else:
    # Each is imported on first use, so that a loader over a list loads no reader of files.
    _HOMES = {
        "Arrow": "._tables._arrow",
        "Cached": "._cached._cached",
        "Chunked": "._chunked._chunked",
        "Concat": "._combined",
        "Folder": "._folder",
        "Interleave": "._streams._interleave",
        "JsonLines": "._records._jsonlines",
        "Mix": "._mix._mix",
        "Records": "._records._records",
        "Source": "._source",
        "Streams": "._streams._streams",
        "Subset": "._combined",
        "TFRecord": "._tfrecord._tfrecord",
        "Tar": "._records._tar",
        "Tokens": "._tokens._tokens",
    }

    def __getattr__(name: str) -> _typing.Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = globals()[name] = getattr(_importlib.import_module(_HOMES[name], __name__), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# The modules that other packages may import.
_OFFERS = """
    _combined _cut _downloads _epochs _folder _identity _mix _piece_map _read _reader _recognise
    _records _rows _source _streams _tables _tokens _undecoded
"""
