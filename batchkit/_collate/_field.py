"""Which field of which rows is being collated: what an error needs to say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchkit._core._errors import CollateError
from batchkit._core._tensors import Array


class Field(NamedTuple):
    path: str
    rows: Sequence[int] | Array | None  # None where the caller names the row itself.

    def row(self, at: int) -> str:
        return "this row" if self.rows is None else f"row {self.rows[at]}"

    def within(self, at: int, count: int) -> Field:
        """The same field, for ``count`` parts of one row."""
        return self if self.rows is None else Field(self.path, [self.rows[at]] * count)

    def among(self, places: Array) -> Field:
        """The same field, for the rows at these places."""
        return self if self.rows is None else Field(self.path, np.asarray(self.rows)[places])

    def error(self, what: str, mend: str) -> CollateError:
        subject = f"field {self.path!r}" if self.path else "the sample"
        return CollateError(f"{subject} {what}.\n{mend}")

    def unequal(self, verb: str, one: object, at: int, other: object, other_at: int) -> str:
        return f"{verb} {one} in {self.row(at)} but {other} in {self.row(other_at)}"

    def passing(self, rule: str) -> str:
        return f"pass fields={{{self.path!r}: bk.{rule}}}."

    def unlike_shapes(self, shapes: Sequence[tuple[int, ...]]) -> str:
        """The way out for rows that differ in shape. An empty list fits any number of axes."""
        full = set(shapes) - {(0,)}
        if () in full or len(set(map(len, full))) > 1:
            return self.keep
        axes = tuple(at for at, sizes in enumerate(zip(*full)) if len(set(sizes)) > 1)
        if axes in ((), (0,)):
            return f"To pad it, {self.passing('Pad()')}"
        if self.path.endswith(("past_time_feat", "future_time_feat")):
            return (
                "To mix Windows of different frequencies, give them all the same time_features=, "
                "such as False or ['day_of_year', 'age'], and as many dynamic features."
            )
        rule = f"Pad(axis={axes if len(axes) > 1 else axes[0]})"
        return f"To pad it, {self.passing(rule)} {self.keep}"

    @property
    def fill(self) -> str:
        """The way out for a row that has no value."""
        return (
            f"To fill the gaps, {self.passing('Stack(missing=0)')} For rows of several lengths, "
            "use bk.Pad(missing=[])."
        )

    @property
    def keep(self) -> str:
        return f"To get a list of the values, {self.passing('Keep()')}"
