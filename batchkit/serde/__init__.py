"""Values to and from msgpack, in the same bytes whichever framework held the arrays."""

from ._functions import dumps, loads
from ._registry import register

__all__ = ["dumps", "loads", "register"]

# The modules that other packages may import.
_OFFERS = "_classes _decoder _dtypes _encoder _format _registry _wire"
