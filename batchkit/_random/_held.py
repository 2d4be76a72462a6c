"""Seeding, saving and restoring the random generators that user code holds.

Left alone, such a generator is copied into each worker and starts over at a resume, so its draws
repeat. It is therefore seeded from the loader's key, as the global generators are. A seed that the
user gave it is mixed in, or two datasets that differ only in that seed would give the same rows.
"""

from __future__ import annotations

import functools
import pickle
import random
import sys
import zlib
from typing import Any

import numpy as np

from ._held_search import generators_in, own_scopes
from ._rng import derive_key, generator

_UNSEEDED = ""  # In place of a seed: the generator took its state from the operating system.
_WORD = 0xFFFFFFFF


class Held:
    """The generators that can be reached from ``holder``, apart from the global ones.

    ``rank`` is that of a process whose rows are its own. There, a generator that the user left
    unseeded must draw otherwise than on the other ranks.
    """

    def __init__(self, holder: object = None, rank: int = 0) -> None:
        self._all: dict[str, Any] = {}
        self._seen: dict[int, object] = {}
        self._rank = rank
        if holder is not None:
            states = {id(_core(own)) for own in _global_generators()}
            for path, found in generators_in(holder, self._seen).items():
                if id(_core(found)) not in states:
                    states.add(id(_core(found)))
                    self._all[path] = found
        seeds = [_seed_of(one) for one in self._all.values()]
        # One that has drawn already is taken for unseeded only beside another that is, as in an
        # albumentations pipeline whose pictures have been looked at.
        self._seeded = [
            (path, seed or "" if seed is not None or _UNSEEDED in seeds else _checksum(one), one)
            for (path, one), seed in zip(self._all.items(), seeds)
        ]

    @classmethod
    def for_pass(cls, iterable: object, *, first: bool, rank: int = 0) -> Held:
        """Those of a stream or a sampler. In its ``first`` pass, a seed of the user's stands."""
        held = cls(iterable, rank)
        held._seeded = []
        for path, one in held._all.items():
            seed = _seed_of(one)
            if seed == _UNSEEDED or not first:
                held._seeded.append((path, _checksum(one) if seed is None else seed, one))
        return held

    def scopes(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Where the holder's code may yet put a generator."""
        return own_scopes(self._seen.values())

    def __len__(self) -> int:
        return len(self._all)

    def has_more_than(self, other: Held) -> bool:
        return not self._all.keys() <= other._all.keys()

    def seeds(self) -> dict[int, tuple[str, str]]:
        """By a generator's id, all that its draws depend on besides the key. Globals count."""
        own = {id(one): (path, seed) for path, seed, one in self._seeded}
        return {id(one): ("", "") for one in _global_generators()} | own

    def seed(self, key: int) -> None:
        for path, seed, one in self._seeded:
            _seed(one, (key, path, seed or (f"rank {self._rank}" if self._rank else "")))

    def save(self) -> list[Any]:
        return [(_state(one), _sequence_state(_sequence(one))) for one in self._all.values()]

    def restore(self, saved: list[Any]) -> None:
        for one, (state, spawning) in zip(self._all.values(), saved):
            if spawning is not None:
                _sequence(one).__setstate__(spawning)
            if isinstance(one, np.random.Generator):
                one.bit_generator.state = state
            elif isinstance(one, random.Random):
                one.setstate(state)
            elif isinstance(one, np.random.BitGenerator):
                one.state = state
            else:
                one.set_state(state)


def _global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random._inst, np.random.mtrand._rand, getattr(torch, "default_generator", None)]


def _core(one: Any) -> Any:
    """The object that has the state. Several of numpy's generators may share one."""
    if isinstance(one, np.random.Generator):
        return one.bit_generator
    return one._bit_generator if isinstance(one, np.random.RandomState) else one


def _state(one: Any) -> Any:
    if isinstance(one, np.random.Generator):
        return one.bit_generator.state
    if isinstance(one, random.Random):
        return one.getstate()
    if isinstance(one, np.random.RandomState):
        return one.get_state(legacy=False)
    return one.state if isinstance(one, np.random.BitGenerator) else one.get_state()


def _seed(one: Any, parts: tuple[int | str, ...]) -> None:
    core = _core(one)
    state: Any
    if isinstance(one, random.Random):
        one.seed(derive_key(*parts))
    elif not isinstance(core, np.random.BitGenerator):
        one.manual_seed(derive_key(*parts) >> 64)
    else:
        if type(core) is np.random.PCG64:
            state = generator(*parts).bit_generator.state
        elif type(core) is np.random.MT19937:  # Its own seeding takes ten times as long.
            words = generator(*parts).bit_generator.random_raw(624) & np.uint64(_WORD)
            state = {"bit_generator": "MT19937", "state": {"key": words.tolist(), "pos": 624}}
        else:
            state = type(core)(derive_key(*parts)).state
        if isinstance(one, np.random.RandomState):
            one.set_state(state)  # This also drops a spare normal.
        else:
            core.state = state
        if (sequence := _sequence(one)) is not None:
            sequence.__setstate__(_sequence_state(sequence, derive_key(*parts) & _WORD >> 1))


def _sequence(one: Any) -> Any:
    """What ``spawn`` uses. The number that it has made alone decides the next one's draws."""
    sequence = one.bit_generator._seed_seq if type(one) is np.random.Generator else None  # type: ignore[attr-defined]
    return sequence if type(sequence) is np.random.SeedSequence else None


def _sequence_state(sequence: Any, spawned: int | None = None) -> tuple[Any, ...] | None:
    if sequence is None:
        return None
    count = sequence.n_children_spawned if spawned is None else spawned
    return sequence.entropy, count, sequence.pool, sequence.pool_size, sequence.spawn_key


def _checksum(one: Any) -> str:
    state = _state(one)
    return str(zlib.crc32(state.numpy() if hasattr(state, "numpy") else pickle.dumps(state, 4)))


def _seed_of(one: Any) -> str | None:
    """What stands for the seed that a generator was given; None if that cannot be told."""
    core = _core(one)
    if isinstance(one, random.Random):
        return _seed_of_twister(one.getstate()[1])
    if not isinstance(core, np.random.BitGenerator):
        return str(one.initial_seed())
    sequence = core._seed_seq  # type: ignore[attr-defined]
    if not isinstance(sequence, np.random.SeedSequence):
        return _checksum(one)  # A RandomState that was given a seed does not keep it.
    entropy: Any = sequence.entropy
    if type(entropy) is int and entropy >> 64 and not sequence.spawn_key:
        return _UNSEEDED
    entropy = "" if type(entropy) is int and entropy >> 64 else np.asarray(entropy).tolist()
    return f"{entropy} {list(map(int, sequence.spawn_key))}"


def _seed_of_twister(state: tuple[int, ...]) -> str | None:
    """Until its first draw, the words of a ``random.Random`` can be unmixed into its seed's.

    A seed of the user's is short, and so recurs among them. The operating system's fills them all.
    """
    if len(state) != 625 or state[0] != 0x80000000:
        return None
    words, places = np.array(state[:-1], np.uint32), np.arange(624, dtype=np.uint32)

    def mixed(before: Any, factor: int) -> Any:
        return (before ^ before >> np.uint32(30)) * np.uint32(factor)

    halfway = (words[3:] + places[3:]) ^ mixed(words[2:-1], 1566083941)
    seed = halfway[1:] - (_first_words()[4:] ^ mixed(halfway[:-1], 1664525))
    return str(zlib.crc32(seed)) if seed[0] in seed[1:100] else _UNSEEDED


@functools.cache
def _first_words() -> Any:
    """What ``random.seed`` mixes a seed into."""
    state: Any = np.random.RandomState(19650218).get_state()
    return state[1]
