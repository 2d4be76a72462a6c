"""Forecasts for windows, as a frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array, as_numpy
from batchkit._memory._arena import SCRATCH

from ._fields import Fields
from ._frame_style import ordinals_from
from ._frequency import pandas
from ._layout import Layout
from ._packed import Packed

_WINDOWS_AT_ONCE = 1024


def forecast_frame(
    packed: Packed,
    layout: Layout,
    fields: Fields,
    items: Array,
    points: Array,
    forecasts: Any,
    quantiles: Sequence[float] | None,
) -> Any:
    names, values = _summarised(forecasts, quantiles, (len(items), layout.future), packed)
    if layout.scale:
        others = set(fields) - {"loc", "scale"}
        for first in range(0, len(items), _WINDOWS_AT_ONCE):
            part = slice(first, first + _WINDOWS_AT_ONCE)
            found = fields.cut(items[part], points[part], SCRATCH, without=others)
            values[:, part] = values[:, part] * found["scale"][:, None] + found["loc"][:, None]
    style = packed.style
    columns = list(zip(names, values))
    if packed.target_shape:
        dimensions = (style and style.dimensions) or range(packed.target_shape[0])
        columns = [
            (f"{name}_{dimension}", each[..., at])
            for name, each in columns
            for at, dimension in enumerate(dimensions)
        ]

    def times(firsts: Array, count: int) -> Any:
        if style is None:
            return packed.freq.periods(
                ordinals_from(packed.starts[items], firsts, count, packed.freq)
            )
        return style.stamps.at(items, firsts, count, packed.starts, packed.freq, style.zone)

    with pandas() as pd:
        if style is None:
            ids = pd.Series([packed.ids[item] for item in items.tolist()])
            keys, time_name = ids.to_frame("item_id"), "timestamp"
        else:
            keys, time_name = style.keys.take(items), style.time_name
        like = {name: name for name in keys.columns}
        if packed.freq.is_dated:  # Integer times have their type already, or a wider one at need.
            like |= {time_name: time_name, "cutoff": time_name}
        made: dict[Any, Any] = {}
        for name, column in [
            *((name, column.array.repeat(layout.future)) for name, column in keys.items()),
            # An index among these stays one, since its own array is read-only.
            (time_name, times(points + layout.lead_time, layout.future)),
            ("cutoff", times(points - 1, 1).repeat(layout.future)),
            *((name, each.ravel()) for name, each in columns),
        ]:
            if name in made:
                raise SourceError(
                    f"the frame of forecasts would have two columns {name!r}.\n"
                    "Rename that column in the DataFrame from which the series are made."
                )
            made[name] = pd.Series(column, dtype=column.dtype, copy=False)
        frame = pd.DataFrame(made, copy=False)
    return frame if style is None else style.library.frame(frame, like)


def _summarised(
    forecasts: Any, quantiles: Sequence[float] | None, steps: tuple[int, int], packed: Packed
) -> tuple[list[str], Array]:
    """The names of the columns, and a new array of (columns, rows, future[, dimensions])."""
    given = as_numpy(forecasts, "forecasts")
    given = np.asarray(forecasts) if given is None else given
    if given.dtype.kind not in "biuf" and given.dtype.name != "bfloat16":
        raise TypeError(f"forecasts must be an array of numbers, not of {given.dtype}.")
    given = given.astype(np.float64 if given.dtype == np.float64 else packed.dtype)
    shape = (*steps, *packed.target_shape)
    if quantiles is None and given.shape == shape:
        return ["forecast"], given[None]
    if quantiles is None or (*given.shape[:1], *given.shape[2:]) != shape or not given.shape[1]:
        sampled = ", ".join(map(str, [shape[0], "samples", *shape[1:]]))
        raise ValueError(
            f"forecasts has the shape {given.shape}.\nFor these indices, give it the shape {shape} "
            f"without quantiles, or ({sampled}) with quantiles such as [0.1, 0.5, 0.9]."
        )
    levels = np.asarray(quantiles)
    if (
        levels.ndim != 1
        or levels.dtype.kind not in "iuf"
        or not 0 < len(levels) == len(np.unique(levels))
        or not ((levels >= 0) & (levels <= 1)).all()
    ):
        raise ValueError(f"quantiles must be different numbers from 0 to 1, not {quantiles!r}.")
    # Rounded, so that np.arange(0.1, 1, 0.1) names a column "0.3".
    names = [f"{level:.7g}" for level in levels.tolist()]
    return names, np.quantile(given, levels, axis=1).astype(given.dtype)
