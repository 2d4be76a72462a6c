"""Keeping the C library's heap from one batch to the next."""

import numpy as np

_LEAST_KEPT, _MOST_KEPT = 1 << 16, 1 << 24


def keep_heap(size: int) -> None:
    """Have glibc keep the memory of a batch's bytes and values for the next batch.

    It gives memory back to the system once more is free than twice the largest block that was ever
    freed. Taking those pages again would be half the time of reading rows of some kilobytes. So a
    large enough block is allocated and freed here, and none of its pages is touched.
    """
    if size >= _LEAST_KEPT:
        np.empty(min(2 << size.bit_length(), _MOST_KEPT), np.uint8)
