"""``Entries``."""

from typing import Any


class Entries(list[Any]):
    """A sample's list of any number of things, such as the pictures of a packed row.

    A plain list of arrays or mappings is collated by position. This one stays whole, so that a
    batch has one list for each row, even when all its rows happen to have as many entries.
    """

    __slots__ = ()
