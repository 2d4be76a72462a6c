from collections.abc import Callable
from typing import Any

def columns(records: list[bytes], empty: Callable[[Any, Any], Any]) -> dict[str, Any] | None: ...
