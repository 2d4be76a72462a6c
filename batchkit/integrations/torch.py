"""A loader as a torch ``DataLoader``, and collation with row indices for torch's own."""

from batchkit._core._names import publish as _publish

from ._torch._collate import Collate, Indexed
from ._torch._dataloader import as_dataloader

__all__ = ["Collate", "Indexed", "as_dataloader"]
_publish(globals())
