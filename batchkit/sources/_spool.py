"""The spool of an Arrow source."""

from batchkit import _files


class Spool(_files.Spool):
    def __init__(self, keys: int) -> None:
        super().__init__()
