"""Sending a loader's code and data to a process that was not forked from it."""

from __future__ import annotations

import gc
import hashlib
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import WorkerError
from batchkit._core._tensors import add_framework, frameworks
from batchkit._memory._shared import SharedFile
from batchkit._pipeline._pipeline import Pipeline
from batchkit.serde import _registry
from batchkit.serde._classes import is_importable

from ._maps import reduce_mapped
from ._overlay import lay_over, uncover
from ._own_modules import OwnModules, check_return, reduce_function

_LARGE = 1 << 16


class Kit(NamedTuple):
    """All that a worker needs."""

    pipeline: Pipeline
    init: Callable[[int], object] | None = None
    allow_pickle: bool = False
    budget: int | None = None  # The bytes of results that it may make without word from the loader.
    dataset: Any = None  # For `init` to find in torch's worker info.
    # Classes that came by value, under their ids in the loader's process.
    copies: dict[int, type] | None = None


class Packed(NamedTuple):
    """A kit as bytes, and what those refer to."""

    data: bytes
    buffers: list[memoryview]  # Large arrays.
    descriptors: list[int]
    specs: dict[str, object]  # Of the user's modules. Reloading a module replaces its spec.
    words: set[str]  # The names and the texts in the user's code.

    def digest(self) -> bytes:
        whole = hashlib.sha1(self.data, usedforsecurity=False)
        for buffer in self.buffers:
            whole.update(buffer)
        return whole.digest()


def has_reloaded(before: Mapping[str, object], now: Mapping[str, object]) -> bool:
    """Whether workers that have imported a module may lack some of its classes."""
    return any(before.get(name, spec) is not spec for name, spec in now.items())


def pack(kit: Kit, *, same_machine: bool) -> Packed:
    """On the same machine, memory maps, ``Cached`` and multiprocessing's objects go by name."""
    descriptors: list[int] = []
    buffers: list[memoryview] = []
    copies: dict[int, type] = {}
    maps: dict[int, Any] = {}
    generators = _global_generators()
    on_trial = False

    def keep_open(descriptor: int) -> int:
        if not on_trial:
            descriptors.append(descriptor)
        return descriptor

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if same_machine and buffer.raw().nbytes >= _LARGE:
            buffers.append(buffer.raw())
            return False
        return True

    def by_reference(value: Any) -> Any:
        if id(value) in generators:
            return generators[id(value)]
        if same_machine and not isinstance(value, type):
            if isinstance(value, SharedFile):
                return _shared_file, (_Inherited(keep_open(value.descriptor)),)
            if type(value) in (np.ndarray, np.memmap):
                return reduce_mapped(value, maps) or NotImplemented
            return _as_multiprocessing_does(value)
        return None

    def reduce(value: Any) -> Any:
        if isinstance(value, type) and not is_importable(value):
            copies[id(value)] = value
        reduced = by_reference(value)
        return own.reduce(value) if reduced is None else reduced

    def try_reduce(value: Any) -> Any:
        if type(value) is types.FunctionType and (module := own.module_of(value)):
            return reduce_function(value, module)
        check_return(value)
        return by_reference(value)

    def travels(value: Any) -> bool:
        nonlocal on_trial
        on_trial = True
        try:
            _pickler(types.SimpleNamespace(write=id), try_reduce, lambda _: False).dump(value)
        except Exception:
            return False
        finally:
            on_trial = False
        return True

    own = OwnModules(travels)
    foreign = [f for f in frameworks() if not type(f).__module__.startswith("batchkit.")]
    file = io.BytesIO()
    if same_machine:
        # multiprocessing lets its objects be pickled only while it seems to start a child.
        child: Any = types.SimpleNamespace(duplicate_for_child=keep_open, DupFd=_Inherited)
        context.set_spawning_popen(child)
    collects = gc.isenabled()
    gc.disable()  # The pickler keeps all that it makes, so collections would only cost time.
    try:
        pickler = _pickler(file, reduce, stays_inside)
        pickler.dump((kit, list(_registry.by_class.values()), foreign))
        while entries := own.entries():
            pickler.dump(entries)
        # The pickler remembers the classes, so these become the very ones that the kit uses.
        pickler.dump(dict(copies))
        specs = {name: vars(module).get("__spec__") for name, module in own.modules.items()}
        return Packed(file.getvalue(), buffers, descriptors, specs, own.words)
    except Exception as error:
        raise WorkerError(
            f"the source, a transform or a registered type cannot be sent to workers: {error}.\n"
            "They start as fresh processes here, so all must be picklable. Open files and "
            "connections on first use, or pass pool=bk.Threads()."
        ) from error
    finally:
        if collects:
            gc.enable()
        context.set_spawning_popen(None)
        vars(own).clear()  # Or a cycle would keep all that was pickled alive.


def _pickler(
    file: Any, reduce: Callable[[Any], Any], stays_inside: Callable[[pickle.PickleBuffer], bool]
) -> Any:
    """cloudpickle's, but ``reduce`` is asked first."""
    import cloudpickle

    pickler = cloudpickle.Pickler(file, protocol=5, buffer_callback=stays_inside)
    usual = cloudpickle.Pickler.reducer_override
    alive = weakref.proxy(pickler)

    def override(value: Any) -> Any:
        # Rows are pickled for every pass, and numpy's own way takes three times as long.
        if type(value) is np.ndarray and value.nbytes < _LARGE and value.dtype.kind in "biuf":
            base = value.base
            in_memory = base is None or (type(base) is np.ndarray and base.base is None)
            if in_memory and value.flags.carray:
                return np.ndarray, (value.shape, value.dtype, bytearray(value.data))
        reduced = reduce(value)
        return usual(alive, value) if reduced is None else reduced

    pickler.reducer_override = override
    return pickler


def _global_generators() -> dict[int, Any]:
    """After ``from random import random``, a copy of the generator would never be seeded."""
    places = ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")
    return {
        id(getattr(sys.modules[module], name)): (getattr, (sys.modules[module], name))
        for module, name in places
        if hasattr(sys.modules.get(module), name)
    }


class _Inherited(NamedTuple):
    """A descriptor that workers inherit. Each kit gets a copy, which its objects may close."""

    descriptor: int

    def detach(self) -> int:
        return os.dup(self.descriptor)


def _shared_file(inherited: _Inherited) -> SharedFile:
    return SharedFile(inherited.detach())


def _as_multiprocessing_does(value: Any) -> Any:
    """How multiprocessing sends a value that processes share, or None for any other."""
    kind = type(value)
    if kind.__module__ == "multiprocessing.synchronize":
        lock = getattr(value, "_semlock", None)
        if lock is not None and lock.name is None:
            raise TypeError(
                f"its {kind.__name__} was made for forked children; make it with "
                "multiprocessing.get_context('spawn')"
            )
    reducer = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
    if reducer is None or kind.__module__ in ("builtins", "functools"):
        return None
    if reducer.__module__.startswith("torch"):
        # torch would move any other tensor into /dev/shm.
        # The public method of a typed storage gives a warning.
        shared = getattr(value, "_is_shared", None) or getattr(value, "is_shared", None)
        return reducer(value) if shared and shared() else None
    return reducer(value)


def unpack(data: bytes | memoryview, buffers: Iterable[memoryview] = ()) -> Kit:
    uncover()
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    kit, registrations, foreign = unpickler.load()
    while isinstance(rest := unpickler.load(), list):
        lay_over(rest)
    for registration in registrations:
        _registry.by_class[registration.cls] = _registry.by_name[registration.name] = registration
    for framework in foreign:
        add_framework(framework)
    return Kit(*kit)._replace(copies=rest)
