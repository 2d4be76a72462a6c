"""Whether a sample was made for its reader alone. If so, a copy of it would guard nothing."""

from typing import Any

from batchkit._core._kernels import has_kernel

__all__ = ["is_private"]


def is_private(values: list[Any], at: int) -> bool:
    """Python code cannot count references reliably, so without the kernel all is copied."""
    return False


if has_kernel("sources._rows._private_kernel"):
    from ._private_kernel import is_private
