from collections.abc import Callable
from typing import Any

from batchkit._core._tensors import Array

def checked(opened: Callable[[int], Any], number: int) -> Array: ...
