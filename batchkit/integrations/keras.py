"""A loader as data for Keras 3's ``fit``, ``evaluate`` and ``predict``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchkit._core._errors import CollateError
from batchkit._core._tree import is_namedtuple
from batchkit._loader._loader import Loader

from ._keras_adapter import adapter_class
from ._keras_feed import Feed
from ._layout import columns_of, full_rows, places
from ._loaders import handle_of
from ._passes import example

__all__ = ["as_dataset"]


def as_dataset(loader: Loader, *, x: Any = None, y: Any = None, sample_weight: Any = None) -> Any:
    """The loader's batches for Keras, on any of its backends. A Keras epoch is a loader epoch.

    ``x``, ``y`` and ``sample_weight`` each name fields: a path gives that field, a list of paths a
    dict, a tuple of paths a tuple, and a dict maps the model's names to paths. Without ``x``, the
    inputs are all other fields. With none of the three, a tuple batch is ``(x, y, sample_weight)``.

    - The ``index_field`` is no input unless it is named. Strings can be chosen on TensorFlow only.
    - Shapes are as in ``tensorflow.as_dataset``. With a ``collate_fn`` no axis is known, so start
      the model with a ``keras.Input``.
    - Prefer ``batches_per_epoch`` to ``steps_per_epoch``, which spreads one pass over several Keras
      epochs.
    - ``predict`` refuses a loader that would not start at its first row. Rows that are filtered out
      or skipped have no prediction.
    - A rank with no row for the last step leaves that step out. Where Keras joins several
      processes, that is a ``BackendError`` on all of them, which ``drop_last``,
      ``batches_per_epoch`` or ``shard=False`` prevents.
    - The result is one of Keras' internal data adapters. If the hooks that it needs are missing,
      this raises ``BackendError``.
    """
    adapter = adapter_class()
    if sample_weight is not None and y is None:
        raise ValueError("sample_weight weighs the loss on y.\nName the targets with y=.")
    handle = handle_of(loader, "as_dataset")
    first = example(handle, Feed())
    found = places(handle, first, full_rows(handle, filler=False))
    chosen = [_select(found, choice) for choice in (y, sample_weight) if choice is not None]
    if x is not None:
        element = (_select(found, x), *chosen)
    else:
        element = _with_inputs(found, chosen, handle.settings.index_field)
    return adapter(handle, columns_of(element, first))


def _parts(node: Any) -> dict[Any, Any]:
    if is_namedtuple(node):
        return dict(zip(node._fields, node))
    if isinstance(node, tuple):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _by_path(node: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, part in _parts(node).items():
        found |= {f"{prefix}{key}": part, **_by_path(part, f"{prefix}{key}.")}
    return found


def _select(found: Any, choice: Any) -> Any:
    if isinstance(choice, Mapping):
        return {name: _select(found, path) for name, path in choice.items()}
    if isinstance(choice, list):
        return {str(path): _select(found, path) for path in choice}
    if isinstance(choice, tuple):
        return tuple(_select(found, path) for path in choice)
    if not isinstance(choice, (str, int)):
        raise TypeError(
            f"x, y and sample_weight name fields of the batch; they are not data: {choice!r:.80}."
        )
    known = _by_path(found) or {"": found}
    if str(choice) not in known:
        raise CollateError(
            f"the batches have no field {choice!r}.\nChoose x, y and sample_weight from "
            f"{list(known)}."
        )
    return known[str(choice)]


def _with_inputs(found: Any, chosen: list[Any], index_field: str | None) -> tuple[Any, ...]:
    """``chosen``, after all other fields as the inputs."""
    used = list(_by_path(tuple(chosen)).values())
    in_order = type(found) is tuple
    if index_field is not None:
        used.append(found[-1] if in_order else found[index_field])
    rest = _without(found, used)
    if not rest:
        raise ValueError("no field is left to be the model's input.\nName one with x=.")
    if not in_order:
        return (rest, *chosen)
    if chosen:
        return (rest[0] if len(rest) == 1 else rest, *chosen)
    if len(rest) > 3:
        raise ValueError(
            f"the batches have {len(rest)} items, and Keras takes (x, y, sample_weight).\n"
            "Say which is which, as in x=(0, 1, 2), y=3."
        )
    return tuple(rest)


def _without(node: Any, used: list[Any]) -> Any:
    if not _parts(node):
        return node
    parts = {key: _without(part, used) for key, part in _parts(node).items() if part not in used}
    parts = {key: part for key, part in parts.items() if part}
    return tuple(parts.values()) if type(node) is tuple else parts
