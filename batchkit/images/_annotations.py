"""Masks and boxes, which follow a picture's cut."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchkit._core._entries import Entries
from batchkit._core._tensors import Array
from batchkit._media._decoder import with_item
from batchkit._media._file import BadFile, called
from batchkit.transforms._paths import field_at, keys_to, with_field

from ._boxes import Cut

Field = str | int


class Annotations:
    """The fields that are drawn on a picture."""

    def __init__(self, masks: Any, boxes: Any, per_box: Any, channels_first: bool) -> None:
        if not (boxes is None or isinstance(boxes, (str, int))):
            raise TypeError(f"boxes must be one field's name, not {boxes!r}.")
        self.masks, self._per_box = _names("masks", masks), _names("per_box", per_box)
        self._boxes = boxes
        if self._per_box and boxes is None:
            raise ValueError("per_box needs boxes, the field whose entries it follows.")
        if boxes in (*self.masks, *self._per_box):
            raise ValueError(f"{boxes!r} holds the boxes, so leave it out of masks and per_box.")
        self._channels_first = channels_first
        named = [*self.masks, *([] if boxes is None else [boxes]), *self._per_box]
        self.fields: list[Field] = list(dict.fromkeys(named))

    def follow(
        self, values: dict[Field, Any], cuts: Sequence[Cut], open_mask: Callable[[Any], Array]
    ) -> list[dict[Field, Any]]:
        """For each cut of one picture, what the ``fields`` hold after it."""
        values, axes = dict(values), {}
        for field in self.masks:
            if (value := values[field]) is not None:  # A rule's `missing` may fill it.
                try:
                    values[field], axes[field] = self._laid(field, open_mask(value), cuts[0].whole)
                except BadFile as error:
                    raise BadFile(
                        f"has a {called('mask', value)} in field {field!r} that {error}"
                    ) from error.__cause__
        boxes = None if self._boxes is None else _checked(self._boxes, values[self._boxes])
        results = []
        for cut in cuts:
            result = dict(values)
            if boxes is not None and self._boxes is not None:
                result[self._boxes], kept = _moved(boxes, cut)
                for field in self._per_box:
                    result[field] = _kept(field, values[field], kept)
            for field, axis in axes.items():
                result[field] = nearest(result[field], cut, axis, self._channels_first)
            results.append(result)
        return results

    def of_views(self, results: list[dict[Field, Any]]) -> dict[Field, Any]:
        """Masks get a first axis. What follows the boxes is a list, since views keep others."""
        joined: dict[Field, Any] = {}
        for field in self.fields:
            each = [result[field] for result in results]
            if field == self._boxes or field in self._per_box:
                joined[field] = Entries(each)
            else:
                joined[field] = None if each[0] is None else np.stack(each)
        return joined

    def _laid(self, field: Field, mask: Array, whole: tuple[int, int]) -> tuple[Array, int]:
        """A mask, and which of its axes is the picture's height."""
        if mask.shape == (0,):
            # An empty list names no dtype, and bool gives way to that of the batch's other rows.
            return np.zeros((0, *whole), bool), 1
        axes = [
            axis
            for axis in ((1,) if field in self._per_box else (0, 1))
            if mask.shape[axis : axis + 2] == whole and mask.ndim <= axis + 3
        ]
        if len(axes) == 1:
            return mask, axes[0]
        if axes:
            raise BadFile(
                f"has the shape {mask.shape}, in which the picture's axes could be either pair.\n"
                "Give it a last axis of length 1 if the first axis counts masks."
            )
        raise BadFile(
            f"has the shape {mask.shape}, and the picture is {whole[0]} high and {whole[1]} wide.\n"
            "Give (height, width), with channels after them or a number of masks before them. A "
            "mask in per_box needs the latter."
        )


def nearest(mask: Array, cut: Cut, axis: int, channels_first: bool) -> Array:
    """The values under the centres of the result's pixels. The mask's height is on ``axis``."""
    (top, left, height, width), (rows, columns) = cut.box, cut.size
    down = (top + (np.arange(rows) + 0.5) * (height / rows)).astype(np.intp)
    across = (left + (np.arange(columns) + 0.5) * (width / columns)).astype(np.intp)
    out = mask.take(down, axis, mode="clip")
    out = out.take(across[::-1] if cut.flipped else across, axis + 1, mode="clip")
    return np.moveaxis(out, -1, axis) if channels_first and out.ndim > axis + 2 else out


def _checked(field: Field, value: Any) -> Array:
    problem = f"has boxes in field {field!r} that are not (n, 4) pixels"
    try:
        boxes = np.asarray([] if value is None else _rows(value), np.float64)
    except (TypeError, ValueError) as error:
        raise BadFile(f"{problem}: {error}") from None
    if boxes.ndim and not len(boxes):
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise BadFile(f"{problem}: their shape is {boxes.shape}.\nGive one box as [box].")
    sides = boxes[:, 2:] - boxes[:, :2]
    if not (right := np.isfinite(sides) & (sides >= 0)).all():
        wrong = boxes[right.argmin() // 2].tolist()
        raise BadFile(
            f"{problem} as left, top, right and bottom: one is {wrong}.\n"
            "If they end in a width and a height, as COCO's do, add the left and the top to those."
        )
    if 0 < boxes.max() <= 1 and (boxes % 1).any():
        raise BadFile(
            f"{problem}: they all lie between 0 and 1.\nMultiply them by its width and height."
        )
    return boxes


def _rows(value: Any) -> Any:
    """pandas gives a list of lists as an array of arrays."""
    return list(value) if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def _moved(boxes: Array, cut: Cut) -> tuple[Array, Array]:
    """The boxes that are left, in the result's pixels, and whether each is one of them."""
    (top, left, height, width), (rows, columns) = cut.box, cut.size
    corners = (boxes.reshape(-1, 2, 2) - (left, top)) * (columns / width, rows / height)
    corners = np.minimum(np.maximum(corners, 0), (columns, rows))
    if cut.flipped:
        corners[:, :, 0] = columns - corners[:, ::-1, 0]
    moved = corners.reshape(-1, 4).astype(np.float32)
    kept = (moved[:, 2] > moved[:, 0]) & (moved[:, 3] > moved[:, 1])
    return moved[kept], kept


def _kept(field: Field, value: Any, kept: Array) -> Any:
    if value is None and not len(kept):
        return None
    is_list = isinstance(value, (list, tuple))
    # Numbers become an array, which keeps its dtype when no entry is left.
    if not is_list or (value and all(isinstance(entry, numbers.Number) for entry in value)):
        value, is_list = np.asarray(value), False
    count = len(value) if is_list or value.ndim else "no"
    if count != len(kept):
        raise BadFile(
            f"has {len(kept)} boxes and {count} entries in field {field!r}.\n"
            "Name in per_box only fields that have an entry for each box."
        )
    return Entries(entry for entry, stays in zip(value, kept) if stays) if is_list else value[kept]


def _names(argument: str, names: Any) -> list[Field]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, (str, int)) and not isinstance(name, bool) for name in listed):
        raise TypeError(f"{argument} must be the names of fields, not {names!r}.")
    return list(dict.fromkeys(listed))


def value_in(sample: Any, field: Field) -> Any:
    """In a tuple, a field is a place, or a path that starts with one, such as ``"1.boxes"``."""
    if not isinstance(sample, (tuple, list)):
        return field_at(sample, keys_to(sample, field))
    place, rest = _place(field)
    return value_in(sample[place], rest) if rest else sample[place]


def with_value(sample: Any, field: Field, value: Any) -> Any:
    if not isinstance(sample, (tuple, list)):
        return with_field(sample, keys_to(sample, field), value)
    place, rest = _place(field)
    return with_item(sample, place, with_value(sample[place], rest, value) if rest else value)


def _place(field: Field) -> tuple[int, str]:
    place, _, rest = str(field).partition(".")
    if not place.removeprefix("-").isdigit():
        raise TypeError(f"the sample is a tuple, so name {field!r} by a place, as in '1.{field}'.")
    return int(place), rest
