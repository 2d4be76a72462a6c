from batchkit._core._tensors import Array

from ._boxes import Box

def resample(
    pixels: Array,
    box: Box,
    out: Array,
    levels: Array | None,
    cubic: bool = False,
    vectors: bool = True,
) -> None: ...
