"""The strategy that turns numpy arrays into one framework's tensors."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from batchkit._collate._collation import Collation
from batchkit._collate._rules import Fields, Rule, rules_by_path
from batchkit._core._batch import Origin, with_origin
from batchkit._core._dtypes import DType, as_dtype, is_float, is_numeric, names_a_dtype
from batchkit._core._errors import BackendError, CollateError
from batchkit._core._subclasses import Subclass
from batchkit._core._tensors import Array, add_framework, are_opaque, in_field, notice_frameworks
from batchkit._core._tree import is_json_like, map_leaves
from batchkit._memory._private import Buffers

from ._stage import Stage

_BUFFERS = Buffers()
COMMON_DTYPES = frozenset(np.dtype(code).num for code in "?bBhilefd")


class Batcher(ABC):
    """Makes batches for one framework.

    A subclass gives ``name``, ``from_numpy``, ``to_numpy`` and ``owns``. Its tensors go to
    ``device``. ``batcher(samples, fields=None)`` collates samples, as ``batchify`` does.
    """

    name: str
    device: Any = None

    _immutable = False

    def __init__(self, *, device: Any = None) -> None:
        self.device = device

    @abstractmethod
    def from_numpy(self, array: Array) -> Any:
        """A tensor on ``self.device`` with the values of a numeric array; it may share memory."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array:
        """A numpy array with the tensor's values; it may share memory, and may be read-only."""

    @abstractmethod
    def owns(self, value: Any) -> bool:
        """Whether ``value`` is a tensor of this framework, going by its type alone."""

    def __call__(self, samples: Iterable[Any], fields: Fields | None = None) -> Any:
        """Collate ``samples`` into one batch, whose ``indices`` are their positions."""
        # Iterating over a mapping or a table would give its keys or its columns.
        if type(samples) is not list and (
            isinstance(samples, (Mapping, str, bytes)) or hasattr(samples, "columns")
        ):
            raise TypeError(
                f"samples must be a list of samples, not one {type(samples).__name__}.\n"
                "For a batch of one, pass [sample]; for batches of columns, use bk.Loader."
            )
        values = list(samples)
        if not values:
            raise CollateError("there are no samples to collate.\nPass at least one.")
        add_framework(self)
        tree = Collation(rules_by_path(fields), _BUFFERS, range(len(values))).of_samples(values)
        indices = np.arange(len(values), dtype=np.int64)
        return with_origin(self._wrap(tree), Origin(indices, len(values)))

    def __repr__(self) -> str:
        device = "" if self.device is None else f"device={self.device!r}"
        return f"{type(self).__name__}({device})"

    def _wrap(self, tree: Any) -> Any:
        """A tree of arrays that nobody else holds, as this framework's tensors."""
        notice_frameworks()
        if type(tree) is not dict:
            return map_leaves(self._wrap_leaf, tree)
        leaf, wrapped = self._wrap_leaf, tree.copy()
        for key, part in tree.items():
            if type(part) is np.ndarray:
                wrapped[key] = leaf(part, key)
            elif not (is_json_like(part) or (type(part) is list and are_opaque(part))):
                wrapped[key] = map_leaves(leaf, part, str(key))
        return wrapped

    def _stage(self) -> Stage | None:
        """What a loader uses in place of ``_wrap``, if the device is not the host."""
        return None

    def _check_sharded(self, rules: Mapping[str, Rule], ends_unevenly: Callable[[], bool]) -> None:  # noqa: B027
        """Raise if batches made by these rules cannot be one rank's share of a step."""

    def _wrap_leaf(self, value: Any, path: object) -> Any:
        if type(value) is not np.ndarray or not is_numeric(value.dtype):
            return value
        try:
            return self.from_numpy(value)
        except BackendError as error:
            raise in_field(error, str(path)) from error.__cause__

    def _tensor_types(self) -> tuple[type, ...]:
        """Types that are known as this framework's without a call of ``owns``."""
        return ()

    def _has_made(self, value: Any) -> bool:
        """Whether ``value`` is already what ``from_numpy`` would give."""
        return self.owns(value)

    def _moves_whole(self, value: Any) -> bool:
        """Whether ``_move`` takes this value, which is no tensor, to a device by its own method."""
        return False

    def _subclass(self, tensor: Any) -> Subclass | None:
        """What ``to_numpy`` loses of a tensor's class, if ``_wrap`` can put it back."""
        return None

    def _on(self, device: Any) -> Batcher:
        """This batcher with another device."""
        moved = copy.copy(self)
        moved.device = device
        return moved

    def _move(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """``Batch.to`` for one tensor."""
        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        for option in kwargs.keys() - {"non_blocking"}:
            raise TypeError(f"Batch.to takes a device and a dtype, not {option}=.")
        for argument in args:
            if names_a_dtype(argument):
                dtype = argument
            elif argument is not None and not isinstance(argument, bool):  # torch's non_blocking.
                device = argument
        if dtype is not None:
            dtype = as_dtype(dtype)
            if not is_float(dtype):
                raise not_a_float(dtype)
        return self._moved(tensor, device, dtype)

    def _moved(self, tensor: Any, device: Any, dtype: DType | None) -> Any:
        """The tensor on ``device``, and as ``dtype`` if it holds floats. None changes nothing."""
        array = self.to_numpy(tensor)
        if dtype is not None and is_float(array.dtype):
            array = array.astype(dtype, copy=False)
        elif device is None:
            return tensor
        return self._beside(tensor, device).from_numpy(array)

    def _beside(self, tensor: Any, device: Any) -> Batcher:
        """The batcher for more tensors like this one: on ``device``, or else where it is."""
        return self._on(getattr(tensor, "device", None) if device is None else device)

    def _unshared(self, tensor: Any) -> Any:
        """A tensor that stays as it is when this one is written to."""
        if self._immutable:
            return tensor
        return self._beside(tensor, None).from_numpy(self.to_numpy(tensor).copy())


def is_flat(tree: Any) -> bool:
    """Whether it is a dict or plain tuple of arrays, of dtypes that torch and JAX take.

    It is for what collation makes, and so takes contiguity and native byte order for granted.
    """
    if type(tree) is not dict and type(tree) is not tuple:
        return False
    for part in tree.values() if type(tree) is dict else tree:
        if type(part) is not np.ndarray or part.dtype.num not in COMMON_DTYPES:
            return False
    return True


def not_a_float(dtype: Any) -> TypeError:
    return TypeError(
        f"Batch.to casts floats to another float type, and {dtype} is not one.\n"
        "To cast one field to any type, pass bk.Stack(dtype=...) for it in fields."
    )


def lacks_dtype(framework: str, dtype: DType) -> BackendError:
    return BackendError(
        f"{framework} has no dtype for {dtype}.\n"
        "Cast the field with bk.Stack(dtype=...), or leave it out with bk.Drop()."
    )


def narrowed(array: Array, dtype: Any, framework: str, mend: str) -> Array:
    """Integers in a narrower type that holds them all."""
    limits = np.iinfo(dtype)
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not limits.min <= value <= limits.max:
            raise BackendError(
                f"{framework} would hold {array.dtype} as {limits.dtype}, which cannot hold "
                f"{value}.\n{mend}"
            )
    return array.astype(dtype)
