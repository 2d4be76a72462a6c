"""``rng()``: a generator that belongs to the sample being made."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable

import numpy as np

from batchkit._core._kernels import has_kernel

_Parts = tuple[int | str, ...]


def _plain_key(*parts: int | str) -> int:
    """128 bits that depend on every part and on its place, on any platform."""
    import hashlib  # It loads OpenSSL, which `import batchkit` need not wait for.

    text = ",".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=16).digest(), "little")


derive_key = _plain_key
if has_kernel("_random._kernel"):
    from ._kernel import derive_key


def generator(*parts: int | str) -> np.random.Generator:
    """``np.random.default_rng(derive_key(*parts))``, made in a fraction of the time."""
    return _maker()(parts)


def _plain_generator(parts: _Parts) -> np.random.Generator:
    return np.random.default_rng(derive_key(*parts))


@functools.cache
def _maker() -> Callable[[_Parts], np.random.Generator]:
    """The kernel's way to make a generator, if with this numpy it gives what numpy's own does."""

    def seen(made: np.random.Generator) -> object:
        sequence = made.bit_generator._seed_seq  # type: ignore[attr-defined]
        state, draw = made.bit_generator.state, made.integers(9, dtype=np.uint32)
        return state, draw, type(sequence), sequence.state, sequence.pool.tolist()

    if not has_kernel("_random._kernel"):
        return _plain_generator
    with contextlib.suppress(Exception):
        from ._kernel import Generators, Seed

        np.random.bit_generator.ISeedSequence.register(Seed)
        # numpy's bit_generator.pxd has the sequence as the first field. The kernel checks that.
        make = Generators(np.random, object.__basicsize__).make
        # The second trial gets the first one's generator again, with half a draw left in it.
        agrees = all(seen(make((trial,))) == seen(_plain_generator((trial,))) for trial in (1, 2))
        # What a user had attached to a generator would stay with it.
        kinds = np.random.Generator, np.random.PCG64
        if agrees and not any(kind.__dictoffset__ or kind.__weakrefoffset__ for kind in kinds):
            return make
    return _plain_generator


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
