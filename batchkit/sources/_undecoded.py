"""Hugging Face's columns of files, whose undecoded values are ``{"bytes": ..., "path": ...}``."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchkit._collate._rules import Drop, Rules
from batchkit._core._errors import Unavailable
from batchkit.transforms._chain import Op
from batchkit.transforms._fields import Rename, Select

from ._combined import with_leaves
from ._streams._interleave import Interleave
from ._streams._streams import Streams
from ._tables._huggingface import HuggingFace


def undecoded(dataset: Any, field: Any, mode: str) -> Any:
    """``dataset`` with the files of its ``Image`` column ``field``, if that changes nothing else.

    Otherwise ``datasets`` decodes each whole picture as it reads the row, only to have it shrunk.
    """
    datasets = sys.modules.get("datasets")
    if type(dataset) is not getattr(datasets, "Dataset", None):
        return dataset
    assert datasets is not None
    feature = dataset.features.get(field)
    if (
        not (isinstance(feature, datasets.Image) and feature.decode)
        or feature.mode not in (None, mode)
        or dataset.format["type"] == "custom"  # The user's own function expects Pillow images.
        or any(map(_has_remote_files, dataset.data.column(field).chunks))
    ):
        return dataset
    return dataset.cast_column(field, dataclasses.replace(feature, decode=False))


def _has_remote_files(chunk: Any) -> bool:
    import pyarrow.compute as pc

    paths = chunk.field("path").filter(chunk.field("bytes").is_null())
    return bool(pc.any(pc.match_substring(paths, "://")).as_py())


_KINDS = ("Audio", "Video")


def recordings(
    source: Any, kinds: tuple[str, ...] = _KINDS, *, transformed: bool = False
) -> dict[str, list[Any]]:
    """The features of these kinds in each column, if the source is of ``datasets``.

    A dataset's own transform expects them decoded, so it has none unless ``transformed``.
    """
    datasets, dataset = sys.modules.get("datasets"), _bare(source)
    if datasets is not None and type(source) in (Streams, Interleave):
        joined: dict[str, list[Any]] = {}
        for stream in _streams_of(source):
            for name, features in recordings(stream, kinds, transformed=transformed).items():
                joined.setdefault(name, []).extend(features)
        return joined
    if type(dataset) is getattr(datasets, "Dataset", None):
        if dataset.format["type"] == "custom" and not transformed:
            return {}
    elif type(dataset) is not getattr(datasets, "IterableDataset", None):
        return {}
    columns = dataset.info.features or {}  # `dataset.features` would copy them all.
    found = {name: list(_recordings(column, kinds)) for name, column in columns.items()}
    return {name: features for name, features in found.items() if features}


def with_files(
    source: Any,
    columns: Iterable[str],
    kinds: tuple[str, ...] = _KINDS,
    decode: Callable[..., Any] | None = None,
    *,
    rated: bool = False,
) -> Any:
    """``source``, in which ``datasets`` decodes no features of these kinds in these columns.

    It gives their files, or else what ``decode`` makes of a feature's mode and of its file. If
    ``rated``, a file has its column's ``sampling_rate``, for a ``Decode`` that never sees it.
    """
    dataset, found = _bare(source), recordings(source, kinds, transformed=decode is not None)
    columns = [name for name in columns if any(each.decode for each in found.get(name, ()))]
    if not columns:
        return source
    if type(source) in (Streams, Interleave):
        return _with_streams(
            source, lambda stream: with_files(stream, columns, kinds, decode, rated=rated)
        )
    is_stream = not hasattr(dataset, "data")
    # A table's `cast_column` would write a column of lists anew. The copy shares the table.
    shared = () if is_stream else dataset.format["format_kwargs"].values()
    twin = dataset if is_stream else copy.deepcopy(dataset, {id(each): each for each in shared})
    for name in columns:
        column = copy.deepcopy(dataset.features[name])
        for feature in _recordings(column, kinds):
            if rated and (rate := getattr(feature, "sampling_rate", None)):
                feature.decode_example = functools.partial(_with_rate, rate)
            elif decode is None:
                feature.decode = False
            else:
                feature.decode_example = functools.partial(decode, feature.mode)
        if is_stream:
            twin = twin.cast_column(name, column)
        else:
            twin.info.features[name] = column
    return twin if dataset is source else HuggingFace(twin)


def _with_rate(rate: int, file: Mapping[str, Any], **_: Any) -> dict[str, Any]:
    return {**file, "sampling_rate": rate}


def without_needless_decoding(
    source: Any, ops: Sequence[Op], rules: Rules, *, stored: bool = False
) -> Any:
    """``source``, in which ``datasets`` decodes no sound or video that a loader leaves out.

    Nobody can tell what the user's own function needs. But without torchcodec it cannot need these,
    since ``datasets`` would raise for every row. Nor can torchcodec's decoders be ``stored``.
    """
    datasets = sys.modules.get("datasets")
    if datasets is None:
        return source
    cannot = not getattr(datasets.config, "TORCHCODEC_AVAILABLE", True)
    cannot = cannot or (stored and not any(op._user_code for op in ops))

    def changed(leaf: Any) -> Any:
        if not (found := recordings(leaf)):
            return leaf
        leaf = with_files(leaf, [name for name in found if _is_left_out(name, ops, rules)])
        return with_files(leaf, found, rated=True) if cannot else leaf

    return with_leaves(source, changed)


def _is_left_out(name: str, ops: Sequence[Op], rules: Rules) -> bool:
    for op in ops:
        if op._user_code:
            return False
        if isinstance(op, Rename):
            name = op.names.get(name, name)
        if isinstance(op, Select):
            paths = map(str, op.paths)
            if not any(path == name or path.startswith(f"{name}.") for path in paths):
                return True
    return isinstance(rules.get(name), Drop)


def _streams_of(source: Streams | Interleave) -> list[Any]:
    if isinstance(source, Interleave):
        return source._streams
    lists = (c.given if c.split_by == "list" else [c.given] for c in source._corpora)
    return [stream for streams in lists for stream in streams]


def _with_streams(source: Streams | Interleave, change: Callable[[Any], Any]) -> Any:
    twin = copy.copy(source)
    if isinstance(twin, Interleave):
        twin._streams = list(map(change, twin._streams))
    else:
        twin._corpora = [
            c._replace(given=[*map(change, c.given)] if c.split_by == "list" else change(c.given))
            for c in twin._corpora
        ]
    return twin


def _bare(source: Any) -> Any:
    return source.dataset if type(source) is HuggingFace else source


def _recordings(feature: Any, kinds: tuple[str, ...]) -> Iterator[Any]:
    if isinstance(feature, (Mapping, list, tuple)):
        for part in feature.values() if isinstance(feature, Mapping) else feature:
            yield from _recordings(part, kinds)
    elif hasattr(feature, "feature"):
        yield from _recordings(feature.feature, kinds)
    elif type(feature).__name__ in kinds:
        yield feature


def fetched(address: str) -> bytes:
    """A file in an archive or on the Hub, as ``datasets`` reads it."""
    from datasets.utils.file_utils import xopen

    from batchkit._files import shown

    try:
        with xopen(address, "rb") as file:
            return bytes(file.read())
    except Exception as cause:  # Each file system has its own errors.
        raise Unavailable(
            f"datasets cannot read {shown(address)} ({type(cause).__name__}).\n"
            "Check the network, and for a private dataset that HF_TOKEN is set."
        ) from cause
