"""Making sure that ranks which share one order all start from the same one.

An *opening* names what a pass starts with, such as a checksum of a sampler's first rows. Ranks
compare openings with their two neighbours, whose notes they look for at ever longer intervals.

No rank knows which of another's loaders is the counterpart of its own. It takes the one that is of
the same kind, and was made as the same in turn among those. That is wrong if a rank has made one
more, so a difference counts only if neither rank has seen the other's opening in any such loader.
"""

from __future__ import annotations

import collections
import zlib
from typing import Any, TypeAlias

from batchkit._core._errors import SourceError

from . import _board
from ._shard import Shard

Opening: TypeAlias = dict[str, Any]

_NOTED = 32  # The passes that a rank's note on a kind of loader goes back.
_OR_WHOLE = (
    "If it is split between the ranks already, or each is to read its own, pass shard=False."
)
_REPEATABLE = (
    "If it draws random numbers, take them from the global generators, or from one that it keeps "
    f"as an attribute, as it is being read: the loader seeds those. {_OR_WHOLE}"
)
_MENDS = {
    "seed": "Pass the same seed on all ranks. Each rank's rows still get draws of their own.",
    "source": f"Give Streams the same streams on all ranks, in the same order. {_OR_WHOLE}",
    "storage": "Read the files in the same way on all ranks: by URL, or from a disk, and with or "
    "without cache_dir. ByFile deals the rows by that.",
    "machine": "Give the ranks of a machine the same range in Shard(machine=), or give none of "
    "them one.",
    "dataset": f"Give all ranks the same dataset, without split_dataset_by_node. {_OR_WHOLE}",
}

_made: collections.Counter[str] = collections.Counter()
_notes: dict[str, list[tuple[int, int, Opening]]] = {}


class Agreement:
    """A loader's side of the comparison. ``kind`` holds what its counterparts have in common."""

    def __init__(self, kind: tuple[object, ...], dataset: Any) -> None:
        self.dataset = dataset
        self.tried = False  # Whether a second opening in this process has been seen to agree.
        self._topic = f"{zlib.crc32(repr(kind).encode()):08x}"
        self._turn = _made[self._topic]
        _made[self._topic] += 1

    def post(self, cycle: int, opening: Opening, shard: Shard) -> None:
        notes = _notes.setdefault(self._topic, [])
        if (self._turn, cycle, opening) not in notes:
            notes[:] = [*notes[-_NOTED:], (self._turn, cycle, opening)]
            _board.post(self._topic, shard.rank, notes)

    def compare(self, cycle: int, opening: Opening, shard: Shard, rank: int) -> bool:
        """Whether that rank is seen to have the same opening. Raise if it has another."""
        theirs = [note for note in _board.read(self._topic, rank) or () if note[1] == cycle]
        if any(not _difference(opening, other) for _, _, other in theirs):
            return True
        own = [seen for _, when, seen in _notes.get(self._topic, ()) if when == cycle]
        for turn, _, other in theirs:
            if turn == self._turn and all(_difference(seen, other) for seen in own):
                self.post(cycle, opening, shard)  # So that the other rank says why, too.
                what = _difference(opening, other)
                raise _refusal(what, f"on rank {shard.rank} differs from that on rank {rank}")
        return False


def compare_with_twin(opening: Opening, twin: Opening) -> None:
    if what := _difference(opening, twin):
        raise _refusal(what, "gives other rows each time that it is opened")


def _difference(one: Opening, other: Opening) -> str:
    """What differs: the first word of a key that both have. One may have read further."""
    differing = (key for key, value in one.items() if other.get(key, value) != value)
    return next(differing, "").partition(" ")[0]


def _refusal(what: str, how: str) -> SourceError:
    return SourceError(
        f"the {what} {how}. The loader gives each rank a share of one order, so rows would be "
        f"lost or repeated.\n{_MENDS.get(what, _REPEATABLE)}"
    )
