"""``Batcher`` strategies, one for each framework, and the choice between them."""

from ._batcher import Batcher
from ._choice import get_backend, set_backend, use_backend
from ._functions import batchify, convert
from ._jax import JaxBatcher
from ._mxnet import MXNetBatcher
from ._numpy import NumpyBatcher
from ._registry import register_backend
from ._tensorflow import TensorFlowBatcher
from ._torch import TorchBatcher

__all__ = [
    "Batcher",
    "JaxBatcher",
    "MXNetBatcher",
    "NumpyBatcher",
    "TensorFlowBatcher",
    "TorchBatcher",
    "batchify",
    "convert",
    "get_backend",
    "register_backend",
    "set_backend",
    "use_backend",
]

# The modules that other packages may import.
_OFFERS = """
    _across _batcher _choice _functions _mxnet _numpy _packed_rows _stage _tensorflow _torch
"""
