from collections.abc import Callable

from batchkit._core._tensors import Array

from ._gather import Parts
from ._positions import Bounds

def gather(
    begins: Array, parts: Parts, eos: int, rows: Array, inputs: Array, targets: Array | None
) -> None: ...
def by_bounds(firsts: Array, bounds: Callable[[int], Bounds], rows: Array, out: Array) -> None: ...
def by_eos(inputs: Array, eos: int, out: Array) -> None: ...
def number_segments(
    edges: Array, sizes: Array, numbers: Array | None, positions: Array | None
) -> None: ...
