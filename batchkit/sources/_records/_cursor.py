"""Reading forwards through blocks of bytes. ``_cursor_kernel.pyx`` compiles this very file.

A ``scan`` makes a few calls for each row, and those of io's own buffer each ask its raw stream for
something. These are closures, since Cython gives the variables of those their C types.
"""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import cython

_PEEKED = 1 << 13
_PEEKED_BY_DEFAULT = 1 << 16


def add_usual(offsets: Iterator[Any], starts: list[int], last: Any, limit: Any) -> list[Any]:
    """Add offsets while they rise from ``last`` and stay below ``limit``. Give the next, if any."""
    for given in offsets:
        if type(given) is not int or not last < given < limit:
            return [given]
        starts.append(given)
        last = given
    return []


def methods(next_block: Callable[[], bytes], refuse: Callable[[int, int], Any]) -> dict[str, Any]:
    """Those of a binary stream. ``refuse(at, goal)`` raises for a seek back, or beyond the end."""
    block: bytes = b""
    at: cython.Py_ssize_t = 0  # In the block.
    before: cython.longlong = 0  # The bytes before the block.

    def hold(size: Any) -> None:
        """So many bytes from here on, if there are as many."""
        nonlocal block, at, before
        parts = [block[at:]] if at < len(block) else []
        held = len(block) - at
        while held < size and (more := next_block()):
            parts.append(more)
            held += len(more)
        block, at, before = b"".join(parts), 0, before + at

    def read(size: Any = -1, /) -> bytes:
        nonlocal at
        if type(size) is not int:
            size = -1 if size is None else operator.index(size)
        count: cython.Py_ssize_t = size if 0 <= size < 2**30 else -1
        if not 0 <= count <= len(block) - at:
            if size < -1:
                raise ValueError("read length must be non-negative or -1")
            hold(float("inf") if size < 0 else size)
            count = len(block) if size < 0 else min(size, len(block))
        at += count
        return block[at - count : at]

    def read1(size: Any = -1, /) -> bytes:
        return read(_PEEKED if size is None or size < 0 else size)

    def peek(size: Any = 0, /) -> bytes:
        if max(size, 1) > len(block) - at:
            hold(max(size, 1))
        return block[
            at : at + min(max(size, _PEEKED) if size else _PEEKED_BY_DEFAULT, len(block) - at)
        ]

    def readline(size: Any = -1, /) -> bytes:
        most = 2**62 if size is None or not 0 <= size < 2**62 else size
        while (end := block.find(b"\n", at, at + most)) < 0 and (held := len(block) - at) < most:
            hold(2 * held + 1)
            if len(block) == held:
                break
        return read(min(most, (len(block) if end < 0 else end + 1) - at))

    def tell() -> Any:
        return before + at

    def seek(offset: Any, whence: Any = 0, /) -> Any:
        nonlocal block, at, before
        if type(offset) is not int:
            offset = operator.index(offset)
        count: cython.Py_ssize_t = offset if 0 <= offset < 2**30 else -1
        if whence == 1 and 0 <= count <= len(block) - at:
            at += count
            return before + at
        while whence == 2:
            block, at, before = next_block(), 0, before + len(block)
            whence = 2 if block else 1
        goal = offset + (before + at if whence else 0)
        if goal < before + at:
            refuse(before + at, goal)
        while goal > before + len(block):
            block, at, before = next_block(), 0, before + len(block)
            if not block:
                refuse(before, goal)
        at = goal - before
        return before + at

    return {each.__name__: each for each in (read, read1, peek, readline, tell, seek)}
