from collections.abc import Callable
from typing import Any

from batchkit._core._tensors import Framework

from ._snapshot import Large

class Copier:
    def __init__(
        self,
        other: Callable[[Any, int | None, Large], Any],
        tensor: Callable[[Framework, Any, int | None, Large], Any],
        owners: dict[type, Framework | None],
        addresses: Callable[[Any], list[int]],
        unchanging: set[type],
    ) -> None: ...
    def snapshot(self, value: Any, up_to: int | None = None, large: Large = None) -> Any: ...
    def shares_memory(self, samples: list[Any]) -> bool: ...
