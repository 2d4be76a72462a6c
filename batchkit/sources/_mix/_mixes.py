"""``Mixes``: all those in a loader's source, which take their seed and their order from it.

They stay the user's own objects, so that ``locate`` answers for the loader. Another loader may have
bound them since, so each task claims them first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from .._reader import parts_of
from ._leg import FileOrders
from ._mixture import Binding, Mixture, Span, mixture_of


class Mixes:
    def __init__(
        self, source: Any, seed: int, by_file: Callable[[Mixture], FileOrders] | None
    ) -> None:
        self._source = source
        self._bound = [
            (mix, Binding(seed, False, by_file and by_file(mix), nested, member is source))
            for mix, (member, nested) in dict(_within(source, False)).items()
        ]
        self.change = any(mix.recipe.phases[1:] for mix, _ in self._bound)
        self.claim()

    def __bool__(self) -> bool:
        return bool(self._bound)

    def claim(self) -> bool:
        """Bind them to this loader. True says that another had them, and may have set its epoch."""
        for mix, binding in self._bound:
            if mix.binding is not binding:
                break
        else:
            return False
        for mix, binding in self._bound:
            mix.bind(binding)
        return True

    @property
    def former(self) -> bool:
        """Whether their first phases are in the order of the first release."""
        return any(binding.former for _, binding in self._bound)

    def set_former(self, former: bool) -> None:
        if former != self.former:
            self._tell(former=former)

    def set_span(self, span: Callable[[int | None, int | None], Span | None]) -> None:
        self._tell(span=span)

    def _tell(self, **news: Any) -> None:
        self._bound = [(mix, dataclasses.replace(old, **news)) for mix, old in self._bound]
        self.claim()

    def changes_before(self, row: int) -> list[str]:
        """A text for each change that has had a say in the source's first rows of the run."""
        return list(_changes(self._source, row))

    def change_within_epoch(self, *, permuted: bool) -> tuple[int, int] | None:
        """The row of a change within an epoch that is permuted as a whole, and the Mix's length."""
        for mix, binding in self._bound:
            for row in () if binding.nested else mix.run.starts[1:]:
                by_file = binding.by_file is not None and mix.run.is_in_turn(row // mix.length)
                if row % mix.length and (permuted or by_file):
                    return row, mix.length
        return None


def _within(source: Any, nested: bool) -> Iterator[tuple[Mixture, tuple[Any, bool]]]:
    if mix := mixture_of(source):
        yield mix, (source, nested and mix.rotates)
    for part in parts_of(source):
        yield from _within(part, mix is not None)


def _changes(source: Any, row: int) -> Iterator[str]:
    mix = mixture_of(source)
    if mix is None:
        epochs = -(-row // max(len(source), 1)) if (parts := parts_of(source)) else 0
        for part in parts:
            yield from _changes(part, epochs * len(part))
        return
    yield from mix.changes_before(row)
    if mix.run.inner:
        at = mix.run.cursors_at(row)
        for part in mix.run.inner:
            length, place = at.lengths.item(part), at.places.item(part)
            place = length if place and at.shuffles[part] else place
            reached = at.cycles.item(part) * length + place
            if mix.run.former:
                reached = max(reached, -(-row // mix.length) * length)
            yield from _changes(mix.parts[part], reached)
