from collections.abc import Callable
from typing import Any

def samples(
    records: list[bytes], decoder_of: Callable[[str], Callable[[bytes], Any] | None]
) -> list[dict[str, Any] | None]:
    """The sample in each record, or None where Python must read it. A decoder's error passes."""
