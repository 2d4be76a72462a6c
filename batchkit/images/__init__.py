"""Pictures, from their files to the batch. Needs the extra ``images``."""

from batchkit._core._names import publish as _publish

from ._decode import Decode

__all__ = ["Decode"]
_publish(globals())
