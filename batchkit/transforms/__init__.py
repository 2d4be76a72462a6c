"""What is done to each sample. Join transforms, and plain functions, with ``+``."""

from ._chain import Map
from ._counts import Filter, FlatMap
from ._fields import Cast, Rename, Select

__all__ = ["Cast", "Filter", "FlatMap", "Map", "Rename", "Select"]

# The modules that other packages may import.
_OFFERS = "_chain _fields _paths"
