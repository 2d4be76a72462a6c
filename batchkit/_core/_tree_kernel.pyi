from collections.abc import Callable
from typing import Any

def is_json_like(value: Any, levels: int = 100) -> bool: ...
def with_real_tuples(value: Any, tag: object, levels: int) -> Any: ...

class Mapper:
    def __init__(
        self,
        other: Callable[..., Any],
        join: Callable[[str, Any], str],
        settled: frozenset[type],
        deepest: int,
        array: type,
    ) -> None: ...
    def map_leaves(
        self,
        leaf: Callable[[Any, str], Any],
        tree: Any,
        path: str = "",
        whole: Callable[[Any], bool] | None = None,
        depth: int = 0,
    ) -> Any: ...
