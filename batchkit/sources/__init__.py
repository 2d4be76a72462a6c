"""Where rows live: files, and sources made of other sources."""

import importlib as _importlib
import typing as _typing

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

if _typing.TYPE_CHECKING:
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
else:
    # Each is imported on first use, so that a loader over a list loads no reader of files.
    def __getattr__(name: str) -> _typing.Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "combined" if name in ("Concat", "Mix", "Subset") else name.lower()
        found = globals()[name] = getattr(_importlib.import_module(f"._{module}", __name__), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# The modules that other packages may import.
_OFFERS = """
    _arrow _arrow_chunks _arrow_file _combined _cut _dataset_shards _epochs _fingerprint _fixed
    _former _interleave _jsonlines _lane_rows _making _mixing _piece_map _read _recognise
    _row_checksum _row_probes _shards _source _stream_reader _streams _survey _text_file _token_ids
    _wrapped
"""
