"""``Batch`` and ``TupleBatch``: a dict and a tuple that know their source rows."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._errors import BackendError, CollateError, name_rows
from ._outline import outline
from ._tensors import in_field, mover, notice_frameworks
from ._tree import map_leaves, map_leaves_traceably

_B = TypeVar("_B", bound="_KnowsRows")


class Origin(NamedTuple):
    """Where a batch came from."""

    indices: NDArray[np.int64]
    real: int  # How many rows are not filler; filler always comes last.
    epoch: int | None = None
    step: int | None = None

    def valid(self) -> NDArray[np.bool_]:
        return np.arange(len(self.indices)) < self.real


class Unaligned(Origin):
    """The rows that user code was given, which are not those of the batch that it made."""

    __slots__ = ()

    def error(self) -> CollateError:
        return CollateError(
            f"collate_fn or batch_transform was given {name_rows(self.indices.tolist())}, and made "
            "a batch that has another number of rows or has filler among them, so the source of "
            "each is not known.\nTo leave rows out, use bk.transforms.Filter, or let the bad rows "
            "raise and pass max_errors=. Otherwise carry the row's number as a field of the sample."
        )


class _KnowsRows:
    _origin: Origin | None = None

    # Users' pickles must not name Origin, whose module may move.
    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_origin": tuple(self._origin) if type(self._origin) is Origin else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _origin=state["_origin"] and Origin(*state["_origin"]))

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        origin, lines = self._origin, [type(self).__name__]
        if origin is not None:
            lines[0] += f" of {name_rows(origin.indices[: origin.real].tolist())}" * (
                origin.real > 0
            )
            filler = len(origin.indices) - origin.real
            lines[0] += f", with {filler} of filler" * (filler > 0)
            lines[0] += f" (epoch {origin.epoch}, step {origin.step})" * (origin.step is not None)
        return "\n".join([*lines, *outline(self)])

    def _known(self, attribute: str) -> Origin:
        if self._origin is None:
            raise AttributeError(
                f"this batch has no {attribute!r}: it was built from its fields alone, as "
                "frameworks do when they rebuild a batch.\nTo carry the rows as a field, pass "
                "index_field='index' to the Loader."
            )
        has_filler = self._origin.real < len(self._origin.indices)
        is_doubted = attribute == "indices" or (attribute == "valid" and has_filler)
        if type(self._origin) is Unaligned and is_doubted:
            raise self._origin.error()
        return self._origin

    @property
    def indices(self) -> NDArray[np.int64]:
        """The source row of each row of the batch, as int64 on the host."""
        return self._known("indices").indices

    @property
    def valid(self) -> NDArray[np.bool_]:
        """False for filler rows."""
        return self._known("valid").valid()

    @property
    def size(self) -> int:
        """The number of rows, filler included."""
        return len(self._known("size").indices)

    @property
    def epoch(self) -> int | None:
        """The loader's epoch; None for a batch that no loader made."""
        return self._known("epoch").epoch

    @property
    def step(self) -> int | None:
        """The batch's number in its epoch; None for a batch that no loader made."""
        return self._known("step").step

    def to(self: _B, *args: Any, **kwargs: Any) -> _B:
        """A batch on another device, or with its floats cast: ``to(device, dtype)``, or either.

        A pinned torch tensor is copied to a GPU without blocking, unless you pass
        ``non_blocking=False``.
        """

        def move(value: Any, path: str) -> Any:
            framework = mover(value)
            try:
                return value if framework is None else framework._move(value, *args, **kwargs)
            except BackendError as error:
                raise in_field(error, path) from error.__cause__

        moved: _B = map_leaves_traceably(move, self, _moves_itself)
        return moved

    def pin_memory(self: _B) -> _B:
        """A batch in pinned memory. Without this, torch's ``pin_memory=True`` drops the rows."""

        def pin(value: Any, path: str) -> Any:
            return value.pin_memory() if hasattr(value, "pin_memory") else value

        pinned: _B = map_leaves(pin, self)
        return pinned


class Batch(_KnowsRows, dict[Any, Any]):
    """The batch of mapping samples: a dict of fields. Its rows are attributes, never keys.

    >>> import batchkit as bk
    >>> batch = bk.batchify([{"x": [1, 2]}, {"x": [3, 4]}])
    >>> batch
    Batch of rows 0, 1
      x  numpy int64 (2, 2)
    >>> batch["x"].tolist(), batch.indices.tolist()
    ([[1, 2], [3, 4]], [0, 1])
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        notice_frameworks()  # Each registers Batch as a tree node.

    def _with_parts(self, parts: Mapping[Any, Any]) -> Batch:
        return new_batch(parts, self._origin)

    def copy(self) -> Batch:
        """A shallow copy that keeps the rows."""
        return self._with_parts(self)

    def __or__(self, other: Any) -> Batch:
        if not isinstance(other, Mapping):
            return NotImplemented
        return new_batch({**self, **other}, self._origin or getattr(other, "_origin", None))

    def __ror__(self, other: Any) -> Batch:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self._with_parts({**other, **self})

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (dict(self),), self.__getstate__()


class TupleBatch(_KnowsRows, tuple[Any, ...]):
    """The batch of tuple samples: a tuple of fields, with the attributes of ``Batch``."""

    def __new__(cls, fields: Iterable[Any] = (), /) -> TupleBatch:
        notice_frameworks()
        return tuple.__new__(cls, fields)

    def _with_parts(self, parts: Mapping[Any, Any]) -> TupleBatch:
        made: TupleBatch = with_origin(tuple(parts.values()), self._origin)
        return made

    def copy(self) -> TupleBatch:
        """A shallow copy that keeps the rows."""
        return self._with_parts(dict(enumerate(self)))


def _moves_itself(container: Any) -> bool:
    return (
        not isinstance(container, _KnowsRows)
        and hasattr(container, "to")
        and bool(mover(container))
    )


def new_batch(fields: Mapping[Any, Any], origin: Origin | None) -> Batch:
    batch = dict.__new__(Batch)
    batch.update(fields)
    batch._origin = origin
    return batch


def with_origin(tree: Any, origin: Origin | None) -> Any:
    """A dict as a ``Batch``, a plain tuple as a ``TupleBatch``; anything else as it is."""
    if isinstance(tree, dict):
        return new_batch(tree, origin)
    if type(tree) in (tuple, TupleBatch):
        batch = tuple.__new__(TupleBatch, tree)
        batch._origin = origin
        return batch
    return tree
