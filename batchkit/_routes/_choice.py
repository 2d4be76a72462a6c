"""Which route a loader takes."""

from __future__ import annotations

from typing import Any

from batchkit.sources._streams._interleave import Interleave, is_one_shot
from batchkit.sources._streams._streams import Streams

from ._batches import BatchRoute
from ._blocks import BlockRoute
from ._interleave import InterleaveRoute
from ._lanes._route import LaneRoute
from ._route import Route
from ._stream import StreamRoute


def route_for(dataset: Any, *, is_stream: bool, in_blocks: bool) -> type[Route]:
    if not is_stream:
        return BlockRoute if in_blocks else BatchRoute
    if isinstance(dataset, Streams):
        return LaneRoute
    # Workers could not share a generator.
    return (
        InterleaveRoute if type(dataset) is Interleave and not is_one_shot(dataset) else StreamRoute
    )
