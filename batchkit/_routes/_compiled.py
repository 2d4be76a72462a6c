"""The files that ``_kernel.pyx`` includes: compiled if they were, and otherwise as they stand."""

from typing import TYPE_CHECKING

from batchkit._core._kernels import has_kernel

if TYPE_CHECKING or not has_kernel("_routes._kernel"):
    from ._cutter import cut_batches
    from ._entries import make_entries
    from ._pace import Pace
else:
    from ._kernel import Pace, cut_batches, make_entries

__all__ = ["Pace", "cut_batches", "make_entries"]
