from batchkit._core._tensors import Array

from ._gather import Parts

def gather(
    begins: Array, parts: Parts, eos: int, rows: Array, inputs: Array, targets: Array | None
) -> None: ...
