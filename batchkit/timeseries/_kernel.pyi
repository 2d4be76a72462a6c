from batchkit._core._tensors import Array

def cut(
    tracks: tuple[tuple[Array, Array, Array], ...],
    items: Array,
    points: Array,
    offset: int,
    out: Array,
) -> None: ...
