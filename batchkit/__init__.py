"""Turn samples into batches for any framework."""

from . import backends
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
