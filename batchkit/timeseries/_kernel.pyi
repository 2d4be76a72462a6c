from batchkit._core._tensors import Array

from ._cut import Piece

def cut(
    tracks: tuple[tuple[Array, Array, Array], ...],
    items: Array,
    points: Array,
    offset: int,
    out: Array,
) -> None: ...
def cut_stored(
    pieces: tuple[Piece, ...],
    places: Array,
    items: Array,
    points: Array,
    offset: int,
    form: int,
    out: Array,
) -> bool: ...
def measure(values: Array, observed: Array, standard: bool, loc: Array, scale: Array) -> None: ...
def rescale(values: Array, observed: Array, loc: Array, scale: Array) -> None: ...
def lag(history: Array, starts: Array, out: Array) -> None: ...
