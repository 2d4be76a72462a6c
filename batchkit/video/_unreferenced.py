"""Telling the packets that no other frame refers to, which a clip may leave undecoded.

FFmpeg can skip them too, but its H.264 decoder then also skips broken packets in silence.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# The first bytes of the units that leave nothing behind: such slices, notes, delimiters and filler.
_H264 = frozenset((1, 6, 9, 12))
_HEVC = frozenset(kind << 1 for kind in (0, 2, 4, 6, 8, 35, 38, 39, 40))


def unreferenced(codec: str, settings: bytes) -> Callable[[Any], bool]:
    """The test for a track's packets. Where it cannot be sure, it says no."""
    has_lengths = len(settings) > 22 and settings[0] == 1  # Else start codes divide the units.
    if has_lengths and codec == "h264":
        harmless, width = _H264, (settings[4] & 3) + 1
    elif has_lengths and codec == "hevc" and settings[21] >> 3 & 7 == 1:
        # With several temporal layers, a higher one may refer to such slices.
        harmless, width = _HEVC, (settings[21] & 3) + 1
    else:
        return lambda packet: False

    def is_unreferenced(packet: Any) -> bool:
        data, at = memoryview(packet), 0
        while at + width < len(data) and data[at + width] in harmless:
            at += width + int.from_bytes(data[at : at + width], "big")
        return at == len(data)

    return is_unreferenced
