"""gluonts' transformations, loaders and estimators, with workers and any backend."""

from ._gluonts._estimator import use_batchkit
from ._gluonts._functions import (
    InferenceDataLoader,
    TrainDataLoader,
    ValidationDataLoader,
    as_stacked_batches,
)
from ._gluonts._stacking import batchify
from ._gluonts._transform import Transform

__all__ = [
    "InferenceDataLoader",
    "TrainDataLoader",
    "Transform",
    "ValidationDataLoader",
    "as_stacked_batches",
    "batchify",
    "use_batchkit",
]
