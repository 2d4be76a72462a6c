"""Turn samples into batches for any framework."""

import importlib as _importlib
import typing as _typing

from . import backends, integrations
from ._collate._rules import Drop, Hash, Keep, Pad, Ragged, Stack
from ._core import _inner_pass
from ._core._batch import Batch, TupleBatch
from ._core._errors import (
    BackendError,
    BatchkitError,
    CollateError,
    SampleError,
    SerdeError,
    SourceError,
    StateError,
    WorkerError,
)
from ._random._rng import rng
from .backends import (
    Batcher,
    JaxBatcher,
    MXNetBatcher,
    NumpyBatcher,
    TensorFlowBatcher,
    TorchBatcher,
    batchify,
    convert,
    get_backend,
    register_backend,
    set_backend,
    use_backend,
)

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "Batch",
    "Batcher",
    "BatchkitError",
    "ByFile",
    "ByLength",
    "CollateError",
    "Drop",
    "Hash",
    "JaxBatcher",
    "Keep",
    "Loader",
    "MXNetBatcher",
    "NumpyBatcher",
    "Pad",
    "Processes",
    "Ragged",
    "SampleError",
    "SerdeError",
    "Shard",
    "SourceError",
    "Stack",
    "StateError",
    "TensorFlowBatcher",
    "Threads",
    "TorchBatcher",
    "TupleBatch",
    "WorkerError",
    "audio",
    "backends",
    "batchify",
    "convert",
    "get_backend",
    "images",
    "integrations",
    "ops",
    "register_backend",
    "retrieval",
    "rng",
    "serde",
    "set_backend",
    "sources",
    "text",
    "timeseries",
    "transforms",
    "use_backend",
    "video",
]

# Tracebacks, saved batches and torch's list of safe classes know these by their public names.
for _class in (Batch, TupleBatch, BatchkitError, *BatchkitError.__subclasses__()):
    if _class.__name__ in __all__:
        _class.__module__ = __name__


def _on_workers(dataset: object, workers: int, **options: _typing.Any) -> _typing.Iterator[object]:
    from ._loader._loader import Loader
    from ._workers._processes import Processes

    # Pickles carry a stream's samples and errors between our own processes; none is stored.
    pool = Processes(allow_pickle=True)
    with Loader(
        dataset, num_workers=workers, pool=pool, shard=False, backend="numpy", **options
    ) as loader:
        yield from loader


_inner_pass.on_workers = _on_workers

if _typing.TYPE_CHECKING:
    from . import audio, images, ops, retrieval, serde, sources, text, timeseries, transforms, video
    from ._loader._loader import Loader
    from ._order._by_file import ByFile
    from ._order._by_length import ByLength
    from ._order._shard import Shard
    from ._workers._processes import Processes
    from ._workers._threads import Threads
else:
    # These, and the packages in __all__, are imported on first use.
    _LATE = {
        "ByFile": "_order._by_file",
        "ByLength": "_order._by_length",
        "Loader": "_loader._loader",
        "Processes": "_workers._processes",
        "Shard": "_order._shard",
        "Threads": "_workers._threads",
    }

    def __getattr__(name: str) -> _typing.Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = _importlib.import_module(f"{__name__}.{_LATE.get(name, name)}")
        if name in _LATE:
            found = globals()[name] = getattr(found, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
