"""The kernel where it was compiled; elsewhere a stand-in that leaves every case to numpy."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

from batchkit._core._kernels import has_kernel


def _decline(*args: object) -> None:
    return None


_OF_SAMPLES = ["split", "stack", "stack_fields", "measure", "lay", "pick", "warm"]
_OF_TENSORS = ["view_tensors", "stack_tensors"]
_OF_PARTS = ["take", "measure_taken", "lay_taken", "take_values", "with_bit"]
_OF_LISTS = ["without_none", "spread", "as_dicts", "copy_arrays", "copy_word_arrays", "narrow"]
_OF_FIELDS = ["Kinds", "usual_fields", "as_objects", "entries"]
_OF_HASH = ["hash_spans", "hash_integers", "hash_values"]
_ALL = _OF_SAMPLES + _OF_TENSORS + _OF_PARTS + _OF_LISTS + _OF_FIELDS + _OF_HASH
NO_KERNEL = SimpleNamespace(**dict.fromkeys(_ALL, _decline))

if TYPE_CHECKING or has_kernel("_collate._kernel"):
    from . import _kernel as kernel
else:
    kernel = NO_KERNEL

__all__ = ["NO_KERNEL", "kernel"]
