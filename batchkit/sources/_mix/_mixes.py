"""``Mixes``: all those in a loader's source, which take their seed and their order from it.

They stay the user's own objects, so that ``locate`` answers for the loader. Another loader may have
bound them since, so each task claims them first.

A hidden one is read by other code than batchkit's, such as a user's dataset. It is freed of any
other loader, and bound only in a run that began with a state of the first release.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from batchkit._core._tree import class_names
from batchkit._random._held_search import objects_in

from .._combined import Combined
from .._reader import BuiltIn, parts_of, reader_of
from ._gate import GATE
from ._leg import FileOrders
from ._mixture import FORMER, UNBOUND, Binding, Mixture, Span, mixture_of


class Mixes:
    def __init__(
        self,
        source: Any,
        seed: int,
        by_file: Callable[[Mixture], FileOrders] | None,
        *,
        on_threads: bool,
    ) -> None:
        self._source = source
        self._bound = [
            (mix, Binding(seed, False, by_file and by_file(mix), nested, member is source))
            for mix, (member, nested) in dict(_within(source, False)).items()
        ]
        self.change = any(mix.recipe.phases[1:] for mix, _ in self._bound)
        reached = dict(self._bound)
        # Nothing tells these an epoch, and torch's Subset names their rows by number.
        self._wrapped = [mix for mix in _wrapped_by_torch(source) if mix not in reached]
        # None, in a copy, stands for a search that is still to be done.
        self._freed: list[Mixture] | None = self._to_free() if Mixture.is_in_use else []
        self.hidden: list[Mixture] = []
        self.is_copy = False  # Another process may have made its own, as a module's globals.
        self._all = {*reached, *(self._freed or ())}
        self.has_any = bool(self._all)
        for mix in self._all:
            mix.on_threads |= on_threads
        self._rebind()

    def __getstate__(self) -> dict[str, Any]:
        own = {*dict(self._bound), *self._wrapped}
        freed = None if self._freed is None or not own.issuperset(self._freed) else self._freed
        return {**vars(self), "is_copy": bool(self.hidden), "_all": own, "_freed": freed}

    def _to_free(self) -> list[Mixture]:
        own = {mix.original for mix, _ in self._bound}
        found = dict.fromkeys([*self._wrapped, *self.hidden_in(self._source, None)])
        return [mix for mix in found if mix not in own]

    def __bool__(self) -> bool:
        return bool(self._bound)

    def needs_turns(self) -> bool:
        for mix in self._all:  # noqa: SIM110 - each task asks, and any() is slower.
            if mix.on_threads:
                return True
        return False

    def turn(self) -> AbstractContextManager[None]:
        """Inside ``with``, no other loader's threads claim them or read them."""
        return GATE.turn(self, self._all) if self.needs_turns() else contextlib.nullcontext()

    def _rebind(self) -> None:
        with self.turn():
            self.claim()

    def claim(self) -> bool:
        """Bind them to this loader. True says that another had them, and may have set its epoch."""
        if self._freed is None:
            self._freed = self._to_free()
        was_taken = False
        for mix in self._freed:
            was_taken |= mix.free()
        bound = self._bound
        if self.hidden:
            bound = [*((mix, FORMER) for mix in self.hidden), *bound]
        for mix, binding in bound:
            if mix.binding is not binding:
                break
        else:
            return was_taken
        for mix, binding in bound:
            mix.bind(binding)
        return True

    @contextlib.contextmanager
    def telling_epoch(self) -> Iterator[None]:
        """An epoch that they are told inside ``with`` holds only while this loader has them."""
        mixes = [own for mix, _ in self._bound for own in (mix, mix.original) if own]
        epochs = [mix.own_epoch for mix in mixes]
        try:
            yield
        finally:
            for mix, epoch in zip(mixes, epochs):
                mix.own_epoch = epoch

    def hidden_in(self, source: Any, transforms: Any) -> list[Mixture]:
        mixes = _hidden_in(source, None if self else transforms)
        seen = {mix for mix, _ in self._bound}
        seen |= {mix.original for mix in (*seen, *mixes) if mix.original}
        return [mix for mix in mixes if mix not in seen]

    def set_hidden(self, hidden: list[Mixture]) -> None:
        for mix in self.hidden:
            if mix.binding is FORMER:
                mix.bind(UNBOUND)
        self.hidden, self.is_copy, self.has_any = hidden, False, bool(self._all or hidden)
        self._rebind()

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
        self._rebind()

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


def _wrapped_by_torch(source: Any, inside: bool = False) -> Iterator[Mixture]:
    if inside and (mix := mixture_of(source)):
        yield mix
    parts = parts_of(source)
    if not isinstance(source, BuiltIn):
        names = class_names(source)
        if "torch.Subset" in names:
            parts, inside = [getattr(source, "dataset", None)], True
        elif "torch.ConcatDataset" in names:
            parts, inside = getattr(source, "datasets", ()), True
    for part in parts:
        yield from _wrapped_by_torch(part, inside)


def hides_new_order(source: Any) -> bool:
    """Whether a hidden Mix in the source has other rows than the first release gave it."""
    return any(mix.recipe.shuffle is None or not mix.run.as_released for mix in _hidden_in(source))


def _hidden_in(source: Any, transforms: Any = None) -> list[Mixture]:
    found = objects_in([*_holders(source), transforms])
    mixes = (mixture_of(own) for own in found if issubclass(type(own), Combined))
    return list(dict.fromkeys(filter(None, mixes)))


def _holders(source: Any) -> Iterator[Any]:
    """The sources within a source whose insides the loader does not know."""
    reader = reader_of(source)
    if not isinstance(source, BuiltIn) or not (reader.parts or reader.is_fixed):
        yield source
        return
    for part in reader.parts:
        yield from _holders(part)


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
