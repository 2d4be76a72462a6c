"""Turn samples into batches for any framework."""

from . import backends, integrations, serde, sources, timeseries, transforms
from ._collate._rules import Drop, Keep, Pad, Ragged, Stack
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
from ._core._rng import rng
from ._loader._loader import Loader
from ._plan._shard import Shard
from ._workers._processes import Processes
from ._workers._threads import Threads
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

__all__ = [
    "BackendError",
    "Batch",
    "Batcher",
    "BatchkitError",
    "CollateError",
    "Drop",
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
    "backends",
    "batchify",
    "convert",
    "get_backend",
    "integrations",
    "register_backend",
    "rng",
    "serde",
    "set_backend",
    "sources",
    "timeseries",
    "transforms",
    "use_backend",
]

# Users' pickles name a class by its module, and private modules may move.
for _class in map(globals().__getitem__, __all__):
    if isinstance(_class, type):
        _class.__module__ = __name__
