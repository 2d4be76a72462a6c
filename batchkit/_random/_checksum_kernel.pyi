from collections.abc import Callable
from typing import Any

def checksum(
    plain: Callable[..., int], value: Any, crc: int = 0, depth: int = 4, *, pictures: bool = False
) -> int: ...
