from collections.abc import Callable
from typing import Any

from batchkit._collate._columns import Empty

class Packer:
    count: int
    sink: Callable[[Any], None]
    def __init__(
        self,
        room: int,
        empty: Empty,
        form_of: Callable[[str], str],
        copy: Callable[[Any], Any] | None,
        to_array: Callable[[Any], Any] | None,
    ) -> None: ...
    def add(self, sample: Any) -> None: ...
    def extend(self, samples: list[Any]) -> None: ...
    def finish(self) -> tuple[Any, list[Any], list[bool]]: ...
