from batchkit._core._tensors import Array

def line_starts(block: bytes, first: int, shift: int) -> Array: ...
def lift_integer_lists(texts: list[bytes]) -> tuple[list[bytes], Array, Array, list[bool]] | None:
    """The texts with ``[]`` for each field that is a list of integers, the values and offsets of
    those lists, and which fields they are. None unless they are the same fields in every text.
    """
