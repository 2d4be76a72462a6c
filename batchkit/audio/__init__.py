"""Sound, from its files to the batch. Needs the extra ``audio``."""

from ._decode import Decode, durations

__all__ = ["Decode", "durations"]
