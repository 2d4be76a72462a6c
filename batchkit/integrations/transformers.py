"""Which rows Hugging Face's Trainer is looking at, and what the model makes of them."""

from batchkit._core._names import publish as _publish

from ._transformers._parquet import ToParquet
from ._transformers._record import Record
from ._transformers._trainer import track_rows

__all__ = ["Record", "ToParquet", "track_rows"]
_publish(globals())
