"""``Mix``, and the checks of its arguments."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from batchkit._core._checks import mixing_weights, row_numbers, true_or_false, whole_number
from batchkit._core._errors import SourceError

from .._combined import Combined, Rows, classes_of, numbered_parts
from .._reader import reader_of
from ._mixture import Mixture
from ._run import LONGEST_RUN, Phase, Recipe
from ._shares import covering_length, rounded, whole_shares


class _LeftOut(int):
    """True, unless the rows must be fixed. It also says how the first release read the call."""

    def __repr__(self) -> str:
        return "True"


_LEFT_OUT = cast(bool, _LeftOut(1))


class Mix(Combined):
    """Rows of several sources, evenly spread, in exactly the proportions of ``weights``.

    A source gives all its rows before it starts over. [Mixtures](mixtures.md) has the rules.

    A state of version 1 or 2 goes on in the order in which it began, until the first ``then``. If
    the ``Mix`` is inside a dataset of your own or of torch, or if a sampler or a ``Subset`` was
    made from its rows, such a state is refused until you pass ``shuffle=False``.

    Args:
        sources: A dict of sources by name, or a list, in which their numbers are their names.
        weights: A dict with the same names, or a list.
        length: The rows in an epoch. Each epoch goes on in the sources where the last one stopped.
            By default an epoch starts them anew, and is just long enough to hold all their rows.
        shuffle: Read a source in a new order each time, and take turns in no fixed pattern.
        seed: Chooses these orders. None takes the loader's.

    >>> import batchkit as bk
    >>> list(bk.sources.Mix([["a", "b", "c", "d"], ["z"]], weights=[2, 1], shuffle=False))
    ['a', 'z', 'b', 'c', 'z', 'd']
    """

    __reader__: Mixture

    def __init__(
        self,
        sources: Iterable[Any] | Mapping[Any, Any],
        weights: Iterable[float] | Mapping[Any, float],
        *,
        length: int | None = None,
        shuffle: bool = _LEFT_OUT,
        seed: int | None = None,
    ) -> None:
        named = isinstance(sources, Mapping)
        parts = numbered_parts("Mix", sources)
        names = list(sources) if named else list(range(len(parts)))
        if not named and isinstance(weights, Mapping):
            raise TypeError(
                f"weights must be a list of numbers, in the order of the sources: {weights!r}.\n"
                "To give them by name, pass the sources as a dict too."
            )
        phase = _phase(0, names, parts, weights, {})
        goes_on = length is not None
        if length is None:
            length = covering_length(phase.shares, list(map(len, parts)))
        length = whole_number("length", length, 1)
        recipe = Recipe(
            [phase],
            length,
            rounded(phase.shares, length),
            goes_on,
            None if shuffle is _LEFT_OUT else true_or_false("shuffle", shuffle),
            None if seed is None else whole_number("seed", seed),
        )
        self.__reader__ = Mixture(parts, names, recipe)

    @property
    def names(self) -> list[Any]:
        """The sources' names, in the order of the numbers that ``locate`` gives."""
        return list(self.__reader__.names)

    def then(
        self,
        row: int,
        weights: Iterable[float] | Mapping[Any, float] | None = None,
        *,
        add: Mapping[Any, Any] | None = None,
        exclude: Mapping[Any, ArrayLike | range] | None = None,
    ) -> Mix:
        """A new ``Mix``, which differs from this one from a row of the run on.

        Each source goes on where it was. A state that was saved up to that row loads into both.

        A loader that permutes whole epochs allows a change only between them. ``shuffle=True`` and
        a sampler do that, and so does ``ByFile`` over a ``Mix`` with ``shuffle=False``.

        Args:
            row: It counts all rows of the run: ``epoch * len(mix) + position``.
            weights: New weights, for all sources.
            add: Further sources, by their names.
            exclude: By a source's name, rows of it that are left out from then on.
        """
        mix = self.__reader__
        last, row = mix.recipe.phases[-1], whole_number("row", row)
        if not last.start <= row < LONGEST_RUN:
            raise ValueError(
                f"row must lie from {last.start}, where the Mix's last phase starts, to "
                f"{LONGEST_RUN}, but is {row}.\nMake the calls of then in the order of their rows."
            )
        for name, given in ("add", add), ("exclude", exclude):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"{name} must be a dict by the sources' names, not {given!r:.80}.")
        names, parts = list(mix.names), list(mix.parts)
        if add:
            if taken := [name for name in add if name in mix.names]:
                raise ValueError(f"the Mix has a source {taken[0]!r} already.\nAdd another name.")
            if weights is None:
                raise ValueError(
                    "an added source needs a weight.\nPass the weights of all sources."
                )
            names, parts = [*names, *add], [*parts, *numbered_parts("Mix", add)]
            classes_of(names, parts)
        excluded = dict(last.excluded)
        for name, rows in (exclude or {}).items():
            part = _number(names, name)
            if reader_of(parts[part]).rotates:
                raise SourceError(
                    f"the rows of source {name!r} change with the epoch, so none can be excluded "
                    "by its number.\nExclude them in the Mix that holds them, by its own then."
                )
            own = row_numbers(f"exclude[{name!r}]", rows, len(parts[part]))
            excluded[part] = np.union1d(excluded.get(part, own), own)
        phase = _phase(row, names, parts, last.weights if weights is None else weights, excluded)
        changed = copy.copy(self)
        recipe = mix.recipe._replace(phases=[*mix.recipe.phases, phase])
        changed.__reader__ = Mixture(parts, names, recipe, mix.binding)
        return changed

    def used(self, row: int) -> dict[Any, float]:
        """By name, the passes over each source before a row of the run, such as 2.5."""
        mix = self.__reader__
        return dict(zip(mix.names, mix.run.used(whole_number("row", row))))

    def locate(
        self, indices: ArrayLike, epoch: int | None = None, step: int | None = None
    ) -> tuple[Rows, Rows]:
        """For each of a batch's ``indices``: the number of its source, and its row there.

        That depends on the batch's ``epoch``; by default, the last that was set. With
        ``batches_per_epoch``, it may depend on its ``step`` too.
        """
        mix = self.__reader__
        rows = row_numbers("indices", indices, LONGEST_RUN if mix.binding.nested else len(self))
        epoch = None if epoch is None else whole_number("epoch", epoch)
        return mix.locate(rows, epoch, None if step is None else whole_number("step", step))

    def find(self, source: Any, rows: ArrayLike | range, epoch: int) -> Rows:
        """The indices that hold these rows of the named source in an epoch, in the run's order.

        A row may be there once, several times or not at all.
        """
        mix = self.__reader__
        part = _number(mix.names, source)
        own = row_numbers("rows", rows, LONGEST_RUN if mix.is_mix(part) else len(mix.parts[part]))
        return mix.indices_of(part, own, whole_number("epoch", epoch))


def _number(names: list[Any], name: Any) -> int:
    if name not in names:
        raise ValueError(f"the Mix has no source {name!r}.\nIts names are {names!r:.200}.")
    return names.index(name)


def _phase(
    start: int, names: list[Any], parts: list[Any], weights: Any, excluded: dict[int, Rows]
) -> Phase:
    if isinstance(weights, Mapping):
        known = set(names)
        for name in weights:
            if name not in known:
                _number(names, name)
        if missing := [name for name in names if name not in weights]:
            raise ValueError(
                f"there is no weight for source {missing[0]!r}.\nGive every source a weight, and "
                "0 to one that is not to be read."
            )
        weights = [weights[name] for name in names]
    given = mixing_weights(weights, len(parts), "sources")
    shares = whole_shares(given)
    for number, (part, share) in enumerate(zip(parts, shares)):
        if share and len(part) == len(excluded.get(number, ())):
            what = "has no row left" if len(part) else "is empty"
            raise SourceError(f"source {names[number]!r} of Mix {what}.\nGive it the weight 0.")
    return Phase(start, given, shares, {part: rows for part, rows in excluded.items() if len(rows)})
