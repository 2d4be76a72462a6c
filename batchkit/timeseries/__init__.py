"""Time series, and their windows as rows by number."""

from batchkit._core._names import publish as _publish

from ._series import Series
from ._windows import Windows

__all__ = ["Series", "Windows"]
_publish(globals())
