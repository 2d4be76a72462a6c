"""A source that claims to lie in pieces, so that ByFile's order can be tried at any size."""

import numpy as np

import batchkit as bk


class InPieces(bk.sources.Source):
    """Row i is the number first + i."""

    def __init__(self, counts, first=0):
        self.counts, self.first = np.array(counts, np.int64), first
        self.starts = np.append(0, np.cumsum(self.counts))

    def __len__(self):
        return int(self.starts[-1])

    def read(self, rows, empty):
        return {"row": rows + self.first}

    def piece_of(self, rows):
        return self.starts.searchsorted(rows, "right") - 1

    def pieces(self):
        return self.counts
