"""The reader of a ``Mix``."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array

from .._combined import Combination, Combined, Rows, in_epoch
from .._cut import CutReader
from .._identity._fingerprint import of_parts
from .._identity._survey import Survey, digest, surveying
from .._reader import Reader, reader_of
from ._leg import Dealt, FileOrders
from ._run import Recipe, Run

_MADE = ("_run", "_dealer", "_in_cycle", "_changes")


class Span(NamedTuple):
    """The places that a loader's steps take from the endless stream of its source's cycles."""

    start: int
    stop: int
    length: int  # Of the loader's source.
    in_turn: bool


@dataclass(eq=False, frozen=True)
class Binding:
    """What a loader has told a ``Mix``."""

    seed: int = 0
    former: bool = False  # The run began with a state of the first release.
    by_file: FileOrders | None = None
    nested: bool = False  # It is a source of another Mix.
    outermost: bool = True
    # With batches_per_epoch: that of an epoch, of one step of it, or of the latest step.
    span: Callable[[int | None, int | None], Span | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "span": None}


UNBOUND, FORMER = Binding(), Binding(former=True)


class Mixture(Combination):
    on_threads = False  # Whether a loader with threads has it.
    own_epoch = 0  # The last that it was told, apart from by a loader that has bound it.
    is_in_use: ClassVar[bool] = False  # Until one is made, no source is searched for any.

    def __init__(
        self, parts: list[Any], names: list[Any], recipe: Recipe, binding: Binding = UNBOUND
    ) -> None:
        self._parts, self.names, self.recipe, self.length = parts, names, recipe, recipe.length
        self.binding, self._epoch = binding, 0
        # A fixed copy is read in this one's place, and so tells where its rows are from.
        self._stand_in: Mixture | None = None
        self.original: Mixture | None = None
        Mixture.is_in_use = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Mixture.is_in_use = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _MADE}

    def _forget(self) -> None:
        for name in _MADE:
            vars(self).pop(name, None)

    def bind(self, binding: Binding) -> None:
        self.binding, self._stand_in = binding, None
        self._forget()
        if self.original is not None:
            self.original.bind(UNBOUND)
            self.original._stand_in = self

    def free(self) -> bool:
        """Undo what a loader has told it or its stand-in. True says that one had."""
        read = self._stand_in or self
        if read.binding is UNBOUND or read.binding is FORMER:
            return False
        read.bind(UNBOUND)
        self.bind(UNBOUND)
        self.set_epoch(self.own_epoch)
        return True

    @property
    def run(self) -> Run:
        return self._run if self._stand_in is None else self._stand_in.run

    @functools.cached_property
    def _run(self) -> Run:
        inner = {
            number: part.__reader__.recipe if mixture_of(part) else None
            for number, part in enumerate(self._parts)
            if reader_of(part).rotates
        }
        binding, lengths = self.binding, np.array(list(map(len, self._parts)), np.int64)
        return Run(self.recipe, lengths, inner, binding.seed, binding.former, binding.by_file)

    @property
    def counts(self) -> list[int]:
        """Each source's rows in an epoch of the first phase, rounded."""
        return self.recipe.counts

    @property
    def shuffle(self) -> bool:
        return self.recipe.shuffle is not False

    def is_read(self, part: int) -> bool:
        return any(any(phase.shares[part : part + 1]) for phase in self.recipe.phases)

    def is_mix(self, part: int) -> bool:
        return self.run.inner.get(part) is not None

    @property
    def rotates(self) -> bool:
        recipe = self.recipe
        own = recipe.goes_on or len(recipe.phases) > 1 or (self.shuffle and not recipe.still)
        return own or super().rotates

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if "_run" in vars(self) and list(map(len, self._parts)) != self._run.lengths.tolist():
            self._forget()
        mix: Mixture | None = self
        while mix is not None:  # The user's own Mix tells where the rows of its copy are from.
            mix._epoch = mix.own_epoch = epoch
            vars(mix).pop("_dealer", None)
            mix = mix.original

    def with_parts(self, parts: list[Any]) -> Combination:
        twin = super().with_parts(parts)
        assert isinstance(twin, Mixture)
        twin.binding, twin._stand_in, twin.original = UNBOUND, None, self
        return twin

    def in_epoch(self, epoch: int) -> Combination:
        twin = copy.copy(self)
        twin._run, twin._epoch = self.run, epoch
        return twin

    def held_still(self, *, in_turn: bool) -> Combination:
        recipe = self.recipe
        is_asked = recipe.goes_on or recipe.shuffle
        if len(recipe.phases) > 1 or (is_asked and not in_turn):
            return self
        twin = super().held_still(in_turn=in_turn)
        assert isinstance(twin, Mixture)
        if not is_asked:
            twin.recipe = recipe._replace(shuffle=False if in_turn else recipe.shuffle, still=True)
        # What is read once has no rounding to make up for, and so keeps the order that it had.
        binding = FORMER if in_turn else UNBOUND
        twin.binding, twin._stand_in, twin.original = binding, None, self
        if self.binding is UNBOUND:
            twin.bind(binding)
        return twin

    # Which rows it has.

    @functools.cached_property
    def _dealer(self) -> tuple[Callable[[Array, int], Dealt], int]:
        return self._dealer_of(self._epoch)

    def _dealer_of(
        self, epoch: int, only_turns: bool = False
    ) -> tuple[Callable[[Array, int], Dealt], int]:
        run = self.run
        epoch *= not run.recipe.still
        return run.dealer(epoch, only_turns=only_turns), epoch * self.length

    def deal(self, rows: Array, epochs: Array, *, only_turns: bool = False) -> Array:
        """The source, turn, cycle and row of each index in its own epoch, as four lines."""
        dealt = np.empty((4, len(rows)), np.int64)
        for epoch in np.unique(epochs).tolist():
            deal, first = self._dealer_of(epoch, only_turns)
            dealt[:, epochs == epoch] = deal(rows[epochs == epoch], first)
        return dealt

    def find_many(self, rows: Rows) -> tuple[Rows, Rows]:
        deal, first = self._dealer
        dealt = deal(rows, first)
        return dealt[0], dealt[3]

    def _told(self, rows: Array, epochs: Any, cycles: Array) -> Array:
        """The epoch in which a source is read whose rows change with it."""
        if not self.run.former:
            return cycles
        starts = self.run.starts
        is_first = len(starts) == 1 or epochs * self.length + rows < starts[1]
        return np.where(is_first, epochs, cycles)

    @functools.cached_property
    def _in_cycle(self) -> Callable[[int, int], Any]:
        parts = self._parts
        kept = functools.lru_cache(2 * len(self.run.inner))
        return kept(lambda part, cycle: in_epoch(parts[part], cycle))

    def _by_part(self, rows: Rows) -> Iterator[tuple[Any, Rows, Rows]]:
        inner = self.run.inner
        if not inner:
            yield from super()._by_part(rows)
            return
        deal, first = self._dealer
        parts, _, cycles, places = deal(rows, first)
        told = self._told(rows, self._epoch, cycles)
        for part in dict.fromkeys(parts.tolist()):
            at = (parts == part).nonzero()[0]
            if part not in inner:
                yield self._parts[part], at, places[at]
                continue
            for cycle in dict.fromkeys(told[at].tolist()):
                own = at[told[at] == cycle]
                yield self._in_cycle(part, cycle), own, places[own]

    def holder(self, row: int) -> tuple[Any, int]:
        if not self.run.inner:
            return super().holder(row)
        ((source, _, places),) = self._by_part(np.array([row], np.int64))
        return source, places.item()

    def locate(self, rows: Rows, epoch: int | None, step: int | None) -> tuple[Rows, Rows]:
        if self.binding.nested:
            epochs, rows = np.divmod(rows, self.length)
        elif self.binding.span is None or not self._varies:
            epochs = np.full_like(rows, self._epoch if epoch is None else epoch)
        else:
            epochs = self._cycles(rows, epoch, step)
        parts, _, cycles, places = self.deal(rows, epochs)
        for part in filter(self.is_mix, self.run.inner):
            places += (parts == part) * self._told(rows, epochs, cycles) * len(self._parts[part])
        return parts, places

    @property
    def _varies(self) -> bool:
        run = self.run
        is_plain = not (run.shuffles or self.recipe.goes_on or run.inner or run.starts[1:])
        return self.rotates and not is_plain

    def _span(self, epoch: int | None, step: int | None) -> Span:
        assert self.binding.span is not None
        if (span := self.binding.span(epoch, step)) is None:
            raise SourceError(
                "the loader cannot calculate which of the Mix's rows these steps have, since "
                "it has batches_per_epoch and a sampler, Filter, FlatMap or shuffle_window, or had "
                "another batch size or world size then.\nGive the Mix a length in place of "
                "batches_per_epoch, or give the rows a field that says where they are from."
            )
        return span

    def _cycles(self, rows: Rows, epoch: int | None, step: int | None) -> Array:
        """With batches_per_epoch, the Mix's own epoch for each index of one of the loader's."""
        start, stop, length, in_turn = self._span(epoch, step)
        if start // length == (stop - 1) // length:
            return np.full_like(rows, start // length)
        if in_turn and self.binding.outermost:
            places = start + (rows - start) % length
            if (places + length >= stop).all():
                return places // length
        is_step = epoch is None or step is not None
        raise SourceError(
            f"the Mix starts over within this {'step' if is_step else 'epoch'} of the loader, so "
            "an index there may stand for several rows.\n"
            f"{'Give' if is_step else 'Pass step=batch.step, or give'} the Mix a length in place "
            "of the loader's batches_per_epoch."
        )

    def indices_of(self, part: int, rows: Rows, epoch: int) -> Rows:
        run, length = self.run, self.length
        start = epoch * length * (not run.recipe.still)
        stop = start + length
        if self.binding.span is not None and not self.binding.nested and self._varies:
            start, stop, whole, in_turn = self._span(epoch, None)
            if not (self.binding.outermost and (in_turn or start % whole == stop % whole == 0)):
                raise SourceError(
                    f"the loader's epoch {epoch} has only some rows of the Mix, in an order of its "
                    "own.\nGive the Mix a length in place of the loader's batches_per_epoch."
                )
        of_run = self.is_mix(part)
        found = [
            (np.sort(leg.find(part, rows, low, high, of_run=of_run)) + leg.start % length) % length
            for leg, low, high in run.legs(start, stop)
        ]
        return np.concatenate(found)

    @functools.cached_property
    def _as_one(self) -> tuple[Reader, Rows] | None:
        if not all(isinstance(reader_of(part), CutReader) for part in self._parts):
            return super()._as_one
        from ._token_files import joined_tokens  # Other mixtures need not wait for its imports.

        return joined_tokens(self._parts)

    # What tells it from others.

    def identity(self) -> str:
        run, recipe = self.run, self.recipe
        parts = self._parts[: len(recipe.counts)]
        with surveying() as survey:
            own: list[Any] = [of_parts(parts), recipe.counts, recipe.goes_on]
            own += [run.seed] * run.shuffles
            if not run.as_released or (recipe.still and run.shuffles):
                own.append([[str(share) for share in recipe.phases[0].shares], recipe.still])
            if survey.with_changes:
                own += self._changes
        return digest(own)

    @functools.cached_property
    def _changes(self) -> list[str]:
        """A text for each phase but the first."""
        texts, by_file = [], self.binding.by_file or {}
        for before, phase in zip(self.recipe.phases, self.recipe.phases[1:]):
            added = range(len(before.shares), len(phase.shares))
            with surveying(FirstPhases()):
                parts = of_parts([self._parts[part] for part in added])
            maps = [reader_of(self._parts[part]).piece_map() for part in added if part in by_file]
            pieces = [_of_numbers(own.counts) for own in maps if own]
            rows = [[part, _of_numbers(own)] for part, own in sorted(phase.excluded.items())]
            shares = [str(share) for share in phase.shares]
            texts.append(f"{phase.start}:{digest([shares, parts, pieces, rows, self.run.seed])}")
        return texts

    def changes_before(self, row: int) -> list[str]:
        return [text for text, start in zip(self._changes, self.run.starts[1:]) if start < row]

    def made_of(self) -> tuple[list[str], Any]:
        return [], [self.recipe, self._epoch, self.run.seed, self.run.former]


class FirstPhases(Survey):
    """For a loader's state, which lists the changes up to its position separately."""

    with_changes = False


def mixture_of(source: Any) -> Mixture | None:
    own = source.__reader__ if isinstance(source, Combined) else None
    return own if isinstance(own, Mixture) else None


def _of_numbers(numbers: Array) -> str:
    return hashlib.blake2b(numbers.astype("<i8").tobytes(), digest_size=8).hexdigest()
