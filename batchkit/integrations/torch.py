"""A loader as a torch ``DataLoader``, and collation with row indices for torch's own."""

from ._torch._collate import Collate, Indexed
from ._torch._dataloader import as_dataloader

__all__ = ["Collate", "Indexed", "as_dataloader"]
