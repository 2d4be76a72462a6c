"""Sending a loader's code and data to a process that was not forked from it."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable, Iterable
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


def pack(kit: Kit, *, same_machine: bool) -> tuple[bytes, list[pickle.PickleBuffer], list[int]]:
    """The kit as bytes, and the large arrays and the descriptors that those refer to.

    On the same machine, memory maps, ``Cached`` and multiprocessing's objects go by reference.
    """
    import cloudpickle

    descriptors: list[int] = []
    buffers: list[pickle.PickleBuffer] = []
    copies: dict[int, type] = {}
    maps: dict[int, Any] = {}

    def keep_open(descriptor: int) -> int:
        descriptors.append(descriptor)
        return descriptor

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if same_machine and buffer.raw().nbytes >= _LARGE:
            buffers.append(buffer)
            return False
        return True

    def reduce(value: Any) -> Any:
        if isinstance(value, type):
            if not is_importable(value):
                copies[id(value)] = value
        elif same_machine:
            if isinstance(value, SharedFile):
                return SharedFile, (keep_open(value.descriptor),)
            if type(value) in (np.ndarray, np.memmap):
                return reduce_mapped(value, maps) or NotImplemented
            if reduced := _as_multiprocessing_does(value):
                return reduced
        return usual(value)

    foreign = [f for f in frameworks() if not type(f).__module__.startswith("batchkit.")]
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file, protocol=5, buffer_callback=stays_inside)
    usual, pickler.reducer_override = pickler.reducer_override, reduce
    if same_machine:
        from multiprocessing.popen_spawn_posix import _DupFd

        # multiprocessing lets its objects be pickled only while it seems to start a child.
        child: Any = types.SimpleNamespace(duplicate_for_child=keep_open, DupFd=_DupFd)
        context.set_spawning_popen(child)
    try:
        pickler.dump((kit, list(_registry.by_class.values()), foreign))
        # The pickler remembers the classes, so these become the very ones that the kit uses.
        pickler.dump(dict(copies))
    except Exception as error:
        raise WorkerError(
            f"the source, a transform or a registered type cannot be sent to workers: {error}.\n"
            "They start as fresh processes here, so all must be picklable. Open files and "
            "connections on first use, or pass pool=bk.Threads()."
        ) from error
    finally:
        context.set_spawning_popen(None)
        del pickler.reducer_override  # Or a cycle would keep all that was pickled alive.
        usual = None
    return file.getvalue(), buffers, descriptors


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
        shared = getattr(value, "is_shared", None)
        return reducer(value) if shared and shared() else None
    return reducer(value)


def unpack(data: bytes | memoryview, buffers: Iterable[memoryview] = ()) -> Kit:
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    kit, registrations, foreign = unpickler.load()
    for registration in registrations:
        _registry.by_class[registration.cls] = _registry.by_name[registration.name] = registration
    for framework in foreign:
        add_framework(framework)
    return Kit(*kit)._replace(copies=unpickler.load())
