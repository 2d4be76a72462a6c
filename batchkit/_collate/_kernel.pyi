from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

_Empty: TypeAlias = Callable[[Sequence[int], DType], Array]
_Refusals: TypeAlias = tuple[Callable[[Any], bool], ...]

def split(values: list[Any]) -> dict[Any, list[Any]] | None: ...
def stack(values: list[Any], empty: _Empty) -> Array | None: ...
def stack_fields(samples: list[Any], empty: _Empty) -> dict[Any, Any] | None: ...
def measure(values: list[Any]) -> tuple[Array, tuple[int, ...], DType] | None: ...
def lay(
    values: list[Any], lengths: Array, out: Array, padding: bytes | None, left: bool
) -> bool: ...
def warm(samples: list[Any], first: int, count: int) -> None: ...
def pick(items: list[Any], rows: Sequence[int]) -> list[Any] | None: ...
def view_tensors(
    tensors: list[Any], capsule: object, dtype: DType, refusals: _Refusals
) -> list[Array] | None: ...
def stack_tensors(
    tensors: list[Any], capsule: object, dtype: DType, refusals: _Refusals, empty: _Empty
) -> Array | None: ...
def take(
    parts: list[Any],
    which: Array | None,
    rows: Array,
    empty: _Empty,
    wanted: Callable[[DType], DType | None] | None = None,
) -> Array | None: ...
def measure_taken(
    parts: list[Any], which: Array | None, rows: Array
) -> tuple[Array, tuple[int, ...], DType] | None: ...
def lay_taken(
    parts: list[Any],
    which: Array | None,
    rows: Array,
    out: Array,
    padding: bytes | None,
    left: bool,
) -> bool: ...
def take_strings(
    parts: list[Any], which: Array | None, rows: Array, decode: bool
) -> list[Any] | None: ...
