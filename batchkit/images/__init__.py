"""Pictures, from their files to the batch. Needs the extra ``images``."""

from ._decode import Decode

__all__ = ["Decode"]

# The modules that other packages may import.
_OFFERS = "_boxes _framing"
