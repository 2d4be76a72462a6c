"""The arguments of `Windows`, checked."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from batchkit._core._tensors import Array

from ._calendar import default_features
from ._packed import Packed

MODES = ("train", "validation", "backtest", "predict")
SCALES = (None, "mean", "standard")


@dataclasses.dataclass(frozen=True)
class Layout:
    past: int
    future: int
    mode: str
    stride: int
    lead_time: int
    min_past: int
    windows: int | None
    holdout: int
    holdout_from: int | None  # The ordinal of a holdout that was given as a time.
    scale: str | None
    lags: tuple[int, ...]
    time_features: tuple[str, ...]
    min_observed: int
    # Whether these were given, and so are the user's word.
    names_min_past: bool
    names_holdout: bool

    @property
    def reach(self) -> int:
        return self.lead_time + self.future

    def held_out(self, packed: Packed) -> int | Array:
        """How many points at the end of each series are held out."""
        if self.holdout_from is None:
            return self.holdout
        kept = (self.holdout_from - packed.starts) // packed.freq.multiple
        held_out: Array = packed.lengths - np.clip(kept, 0, packed.lengths)
        return held_out

    def summary(self, packed: Packed) -> dict[str, Any]:
        """What the fingerprint covers.

        Stored states rely on it: some options count only if they are used.
        """
        defaults: dict[str, Any] = {"holdout_from": None, "scale": None, "min_observed": 0}
        defaults |= {"lags": (), "time_features": default_features(packed.freq)}
        return {
            name: value
            for name, value in dataclasses.asdict(self).items()
            if not name.startswith("names_") and (name not in defaults or value != defaults[name])
        }
