"""``Pad`` on other axes than the first, as for pictures of unequal size."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from batchkit._core._tensors import Array
from batchkit._memory._arena import SCRATCH, Arena

from ._arrays import checked_padding, checked_width, padded_dtype
from ._field import Field
from ._numbers import as_arrays
from ._rules import Pad
from ._snapshot import with_own_items


def pad_axes(
    values: list[Any], field: Field, arena: Arena, rule: Pad
) -> tuple[Array, dict[str, Array]]:
    """The padded field, and the fields to add beside it."""
    arrays, axes = _rows(values, field, rule)
    padding = checked_padding(rule, arrays[0].dtype, field)
    sizes = np.array([array.shape for array in arrays], np.int64)
    shape = list(arrays[0].shape)
    for axis in axes:
        shape[axis] = checked_width(sizes[:, axis], rule, field)
    first = SCRATCH if rule.time_major else arena
    out = first.empty((len(arrays), *shape), arrays[0].dtype)
    out[...] = padding
    is_cut, sizes = (sizes > shape).any(), np.minimum(sizes, shape)
    left = rule.side == "left"
    for at, (array, counts) in enumerate(zip(arrays, sizes.tolist())):
        kept = array[_corner(array.shape, counts, left)] if is_cut else array
        out[at][_corner(shape, counts, left)] = kept
    added = {}
    if rule.mask is not None:
        widths = [shape[axis] for axis in sorted(axes)]
        mask = first.empty((len(arrays), *widths), np.dtype(bool))
        mask[...] = False
        for row, counts in zip(mask, sizes[:, sorted(axes)].tolist()):
            row[_corner(widths, counts, left)] = True
        added[rule.mask] = arena.copy(mask.T) if rule.time_major else mask
    if rule.lengths is not None:
        added[rule.lengths] = arena.copy(
            sizes[:, axes if isinstance(rule.axis, tuple) else axes[0]]
        )
    if rule.time_major:
        out = arena.copy(np.moveaxis(out, axes[0] + 1, 0))
    return with_own_items(out), added


def _corner(shape: Any, counts: list[int], left: bool) -> tuple[slice, ...]:
    return tuple(
        map(slice, map(operator.sub, shape, counts), shape) if left else map(slice, counts)
    )


def _rows(values: list[Any], field: Field, rule: Pad) -> tuple[list[Array], list[int]]:
    """Rows as arrays that differ in the padded axes alone, and those axes, counted from 0."""
    arrays = as_arrays(values, field, padded_dtype(values, rule))
    model = next((at for at, array in enumerate(arrays) if array.shape != (0,)), None)
    if model is None:  # Empty lists have as many axes as are asked of them.
        highest = max(0, *(axis + 1 for axis in rule._axes))
        model, shape = 0, (0,) * (highest - min(0, *rule._axes))
    else:
        shape = arrays[model].shape
    axes = [axis % len(shape) for axis in rule._axes if -len(shape) <= axis < len(shape)]
    if len(set(axes)) < len(rule._axes):
        raise field.error(
            f"has shape {shape} in {field.row(model)}, which does not fit axis={rule.axis}",
            "Pad's axes are those of one sample, counted from 0, and each may be named once.",
        )
    shapes = [array.shape for array in arrays]
    fixed = [0 if axis in axes else size for axis, size in enumerate(shape)]
    is_fixed = [axis not in axes for axis in range(len(shape))]
    for at, array in enumerate(arrays):
        if array.shape == (0,):
            arrays[at] = array.reshape(fixed)
        elif array.ndim != len(shape) or list(map(operator.mul, is_fixed, array.shape)) != fixed:
            what = field.unequal("has shape", shape, model, array.shape, at)
            advice = field.unlike_shapes(shapes)
            raise field.error(what, f"Only axis={rule.axis} may differ. {advice}")
    return arrays, axes
