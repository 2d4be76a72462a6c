from collections.abc import Callable
from typing import Any

def samples(
    records: list[bytes], decoders_of: Callable[[str], tuple[Any, Any]], few: int
) -> list[dict[str, Any] | None]:
    """The sample in each record, or None where Python must read it.

    A field's first decoder is tried on members of fewer than ``few`` bytes. The second takes over
    if that raises, and its own error passes. Either may be None.
    """
