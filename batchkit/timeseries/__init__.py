"""Time series, and their windows as rows by number."""

from ._series import Series
from ._windows import Windows

__all__ = ["Series", "Windows"]
