"""The check that a contender delivers every row of the dataset once, unchanged, in any order."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from . import by_hand
from .workloads import Workload


class DifferentData(Exception):
    pass


def digest(batches: Iterable[Mapping[str, Any]]) -> str:
    """Sum up rows, field names, dtypes and shapes, whichever rows share a batch."""
    layouts, rows = set(), []
    for batch in batches:
        arrays = {name: np.asarray(batch[name]) for name in sorted(batch)}
        layouts.add(repr([_layout(name, array) for name, array in arrays.items()]))
        rows.append(sum(_row_hashes(array, salt) for salt, array in enumerate(arrays.values())))
    ordered = np.sort(np.concatenate(rows)).tobytes() if rows else b""
    return hashlib.sha256(repr(sorted(layouts)).encode() + ordered).hexdigest()


def expected(workload: Workload) -> str:
    dataset, size = workload.dataset(), workload.batch_size
    collate = by_hand.pad_in_a_loop if "tokens" in dataset[0] else by_hand.stack
    return digest(
        collate([dataset[row] for row in range(start, start + size)])
        for start in range(0, len(dataset), size)
    )


def require(contender: str, delivered: str, wanted: str) -> None:
    if delivered != wanted:
        raise DifferentData(f"{contender} did not deliver each row of the dataset once, unchanged")


def _layout(name: str, array: np.ndarray) -> tuple[object, ...]:
    if name == "tokens":
        # The width follows the batch's longest row, so it only has to be no wider than that.
        return name, array.dtype.str, len(array), bool(array[:, -1].any())
    return name, array.dtype.str, array.shape


def _row_hashes(array: np.ndarray, salt: int) -> np.ndarray:
    # A weighted sum of words is quick enough for gigabytes, and zero padding adds nothing to it.
    data = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    words = data.view(np.uint64) if data.shape[1] % 8 == 0 else data.astype(np.uint64)
    return words @ weights(words.shape[1], salt)


@cache
def weights(count: int, salt: int) -> np.ndarray:
    return np.random.PCG64(salt).random_raw(count) | np.uint64(1)
