"""Weights as whole numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

_FINEST = 1 << 200  # Beyond this denominator, exact fractions cost much and change no count.
_LONGEST_PERIOD = 1 << 50


def whole_shares(weights: Sequence[float]) -> list[int]:
    """0.1 stands for a tenth and 1 / 3 for a third, not for the floats nearest to them."""
    most, scale = max(weights), 1
    ratios = {weight: Fraction(weight / most).limit_denominator(10**9) for weight in set(weights)}
    for ratio in ratios.values():
        if (scale := math.lcm(scale, ratio.denominator)) > _FINEST:
            scale = _FINEST
            break
    return [ratios[weight].numerator * scale // ratios[weight].denominator for weight in weights]


def covering_length(shares: Sequence[int], lengths: Sequence[int]) -> int:
    """Just enough rows for all rows of all sources, and if that is near, for exact proportions."""
    period = sum(shares)
    length = max(-(-rows * period // share) for rows, share in zip(lengths, shares) if share)
    return length + (-length % period if period <= max(length, 1000) else 0)


def rounded(shares: Sequence[int], length: int) -> list[int]:
    """Each source's part of ``length`` rows. The largest remainders are rounded up."""
    period = sum(shares)
    exact = [divmod(share * length, period) for share in shares]
    counts = [count for count, _ in exact]
    for part in sorted(range(len(exact)), key=lambda part: -exact[part][1])[: length - sum(counts)]:
        counts[part] += 1
    return counts


def in_a_period(shares: Sequence[int]) -> list[int]:
    """The same proportions in numbers that int64 can work with."""
    return rounded(shares, min(sum(shares), _LONGEST_PERIOD))
