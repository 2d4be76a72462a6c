"""What is known of a file of tokens, whatever its format."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from batchkit._core._dtypes import DType
from batchkit._core._errors import Unavailable
from batchkit._core._tensors import Array
from batchkit._files import File, Span, is_refused

from ._positions import Bounds

# Gives the bytes of a file from a start to a stop, or to its end.
Read: TypeAlias = Callable[[File, int, int], bytes]

START_BYTES = 1 << 12  # Enough for the header of any .npy file of integers.


class Index(NamedTuple):
    """``span`` holds the ``offsets`` of ``Bounds``, and then the picks if there are any."""

    span: Span
    offsets: int
    unit: int

    def bounds(self, data: Array) -> Bounds:
        numbers = data.view("<i8")
        if len(numbers) == self.offsets:
            return Bounds(numbers, None, self.unit)
        return Bounds(numbers[: self.offsets], numbers[self.offsets :], self.unit)


class Layout(NamedTuple):
    """A file holds ``length`` tokens of ``dtype`` from byte ``start`` on."""

    start: int
    length: int
    dtype: DType
    documents: Index | None = None

    def byte(self, token: int) -> int:
        return self.start + token * self.dtype.itemsize


def name_of(file: File) -> str:
    """In ``tar://a.bin::s3://bucket/b.tar``, that is ``a.bin``."""
    inner, _, outer = file.path.partition("::")
    return (inner if file.is_remote and "://" in outer else file.path).rpartition("/")[2]


def beside(file: File, name: str, *, needed: bool) -> File | None:
    """Behind a signed URL, a store refuses to say whether another file exists."""
    try:
        return file.sibling(name)
    except Unavailable as error:
        if needed or (file.is_remote and not is_refused(error)):
            raise
        return None
