"""Sending a loader's code and data to a process that was not forked from it."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import WorkerError
from batchkit._core._tensors import add_framework, frameworks
from batchkit._memory._shared import SharedFile
from batchkit._pipeline._pipeline import Pipeline
from batchkit.serde import _registry
from batchkit.serde._classes import is_importable

from ._maps import MapReferences


class Kit(NamedTuple):
    """All that a worker needs."""

    pipeline: Pipeline
    init: Callable[[int], object] | None
    allow_pickle: bool
    copies: dict[int, type]  # Classes that came by value, under their ids in the loader's process.


def pack(kit: Kit, *, same_machine: bool) -> tuple[bytes, list[int]]:
    """The kit as bytes, and the descriptors that they refer to.

    On the same machine, memory maps and ``Cached`` go by reference.
    """
    import cloudpickle

    descriptors: list[int] = []
    copies: dict[int, type] = {}
    maps = MapReferences()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type):
                if not is_importable(value):
                    copies[id(value)] = value
            elif same_machine and isinstance(value, SharedFile):
                descriptors.append(value.descriptor)
                return SharedFile, (value.descriptor,)
            elif same_machine and type(value) in (np.ndarray, np.memmap):
                return maps.reduce(value) or NotImplemented
            return super().reducer_override(value)

    foreign = [f for f in frameworks() if type(f).__module__ != "batchkit"]
    file = io.BytesIO()
    pickler = Pickler(file)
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
    return file.getvalue(), descriptors


def unpack(data: bytes | memoryview) -> Kit:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    kit, registrations, foreign = unpickler.load()
    for registration in registrations:
        _registry.by_class[registration.cls] = _registry.by_name[registration.name] = registration
    for framework in foreign:
        add_framework(framework)
    return Kit(kit.pipeline, kit.init, kit.allow_pickle, unpickler.load())
