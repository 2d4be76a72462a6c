from collections.abc import Callable
from typing import Any

from batchkit._core._tensors import Framework

class Copier:
    def __init__(
        self,
        other: Callable[[Any, int | None], Any],
        tensor: Callable[[Framework, Any, int | None], Any],
        owners: dict[type, Framework | None],
    ) -> None: ...
    def snapshot(self, value: Any, up_to: int | None = None) -> Any: ...
