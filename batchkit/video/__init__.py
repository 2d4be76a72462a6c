"""Video, from its files to the batch. Needs the extra ``video``."""

from ._decode import Decode

__all__ = ["Decode"]
