"""Hugging Face's Trainer: training it on a loader, and seeing which rows it is looking at."""

from ._transformers._feeding import use_loader
from ._transformers._parquet import ToParquet
from ._transformers._record import Record
from ._transformers._trainer import track_rows

__all__ = ["Record", "ToParquet", "track_rows", "use_loader"]
