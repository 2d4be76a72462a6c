from collections.abc import Sequence

from batchkit._core._dtypes import DType
from batchkit._core._tensors import Array

def view(shape: Sequence[int], dtype: DType, base: Array, offset: int) -> Array: ...
def aligned(shape: Sequence[int], dtype: DType) -> Array: ...
