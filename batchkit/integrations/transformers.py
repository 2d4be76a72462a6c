"""Which rows Hugging Face's Trainer is looking at, and what the model makes of them."""

from batchkit._core._names import publish as _publish

from ._transformers_parquet import ToParquet
from ._transformers_record import Record
from ._transformers_trainer import track_rows

__all__ = ["Record", "ToParquet", "track_rows"]
_publish(globals())
