"""``rng()``: a generator that belongs to the sample being made."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable

import numpy as np


def derive_key(*parts: int | str) -> int:
    """128 bits that depend on every part and on its place, on any platform."""
    text = ",".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=16).digest(), "little")


class _Current(threading.local):
    # Set by whoever calls user code: gives the generator of the sample at hand.
    provider: Callable[[], np.random.Generator] | None = None


current = _Current()


def rng() -> np.random.Generator:
    """The random generator of the sample that the calling source or transform is making.

    It is keyed by the loader's seed, the epoch and the sample's place in the unsharded order, so
    its draws are the same for any pool, batch size and world size. Further calls for one sample
    continue the same generator. Outside a loader it is a fresh, unseeded one.
    """
    provider = current.provider
    return np.random.default_rng() if provider is None else provider()
