"""Ops, and chains of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from batchkit._collate._columns import Columns, Empty


class Joinable:
    def __add__(self, other: Transform) -> Chain:
        return Chain((*ops_of(self), *ops_of(other)))

    def __radd__(self, other: Transform) -> Chain:
        return Chain((*ops_of(other), *ops_of(self)))


Transform: TypeAlias = Joinable | Callable[[Any], Any]


# What the function of an op gives for a sample.
ONE = "the new sample"
MAP = "the new sample, which may not be None"
FILTER = "whether to keep it"
MANY = "an iterable of samples, which are then copied"


class RowsAtHand(Protocol):
    """The rows that an op is given together."""

    at: Any  # Which of them is at hand.
    empty: Empty  # Memory of the batch itself.

    def rng(self, at: int) -> np.random.Generator:
        """What ``bk.rng()`` is for a row."""


class Op(Joinable):
    """One transform. ``_apply`` defines it, and ``_on_columns`` may do the same for many rows."""

    _one_to_one: ClassVar[bool] = True
    _user_code: ClassVar[bool] = False
    _prefers_columns: ClassVar[bool] = False  # Whether it is worth splitting samples for.
    _by_chance = False  # Whether it is known to draw how many samples a row gives.
    _is_fixed: ClassVar[bool] = False  # Whether it holds nothing that the program can change.

    def __init_subclass__(cls, *, fixed: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_fixed = fixed  # It is not inherited, since a subclass may add anything.

    def _apply(self, sample: Any) -> Any:
        """The new sample, or a list of them unless the op is one to one."""
        raise NotImplementedError

    def _call(self) -> tuple[str, Callable[[Any], Any]]:
        """The function that the loop over rows calls, and what it gives."""
        return ONE if self._one_to_one else MANY, self._apply

    def _on_columns(self, columns: Columns, rows: RowsAtHand) -> Columns | None:
        """The result as columns. If this gives None or raises, ``_apply`` is used instead."""
        return None

    @property
    def _takes_columns(self) -> bool:
        return type(self)._on_columns is not Op._on_columns

    def _bind(self, dataset: Any, earlier: Sequence[Op], later: Sequence[Op]) -> tuple[Op, Any]:
        """The op to run on a dataset between those others, and the dataset in the form to read."""
        return self, dataset


class BlockOp(Op):
    """An op that takes all the samples of a block at once."""

    _one_to_one = False
    _user_code = True

    def _apply_block(self, samples: list[tuple[int, Any]], rows: RowsAtHand) -> Iterator[Any]:
        """The results of ``(at, sample)`` pairs, which it must leave unchanged.

        A result, an error and ``rng()`` belong to the row that the op has put in ``rows.at``.
        """
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Chain(Joinable):
    steps: tuple[Op, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.steps))


@dataclass(frozen=True, repr=False)
class FunctionOp(Op):
    function: Callable[[Any], Any]
    _user_code = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"{type(self).__name__} takes a function, not {self.function!r}.")

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{type(self).__name__}({name})"


class Map(FunctionOp):
    """Replace each sample by ``function(sample)``.

    >>> import batchkit as bk
    >>> chain = bk.transforms.Map(abs) + (lambda number: number + 1)
    >>> bk.Loader([-1, 2], 2, transform=chain).peek().tolist()
    [2, 3]
    """

    def _call(self) -> tuple[str, Callable[[Any], Any]]:
        return MAP, self.function


def returned_none() -> TypeError:
    return TypeError("it returned None. Return the sample, or to drop samples, use Filter.")


def bound(transform: Transform | None, dataset: Any) -> tuple[tuple[Op, ...], Any]:
    """The ops of a transform, once each has seen the dataset, and the dataset to read."""
    ops: list[Op] = []
    given = ops_of(transform)
    for at, op in enumerate(given):
        op, dataset = op._bind(dataset, tuple(ops), given[at + 1 :])
        ops.append(op)
    return tuple(ops), dataset


def ops_of(transform: Transform | None) -> tuple[Op, ...]:
    if transform is None:
        return ()
    if isinstance(transform, Chain):
        return transform.steps
    if isinstance(transform, Op):
        return (transform,)
    if any(cls.__module__.startswith("gluonts.transform") for cls in type(transform).__mro__):
        raise TypeError(
            "a gluonts transformation takes an iterator of rows, not one sample.\n"
            "Wrap it in bk.integrations.gluonts.Transform."
        )
    if callable(transform):
        return (Map(transform),)
    raise TypeError(
        f"a transform is a function of one sample, or bk.transforms joined with +, not "
        f"{transform!r}."
    )
