"""What the lanes of ``Streams`` need to know of it, and of their loader."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Corpus(NamedTuple):
    given: Any
    name: str
    first: int  # The number of its first stream among those of all corpora.
    size: int  # Its streams.
    split_by: Literal["list", "shards", "workers"]


class Corpora:
    _corpora: list[Corpus]
    _count: int  # The streams of them all.
    _lanes: int
    _shares: list[int] | None  # With weights, each corpus's rows in the pattern.
    _shuffle: bool


class Deal(NamedTuple):
    """What decides which streams a loader's lanes get."""

    seed: int = 0
    former: int = -1  # The last cycle that follows the rules of states of version 2.
    moves_from: int | None = None  # From this cycle on, the deal moves on by a lane in each.
    rank: int = 0
    world: int = 1
