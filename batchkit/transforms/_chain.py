"""Steps, and chains of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias


class Joinable:
    def __add__(self, other: Transform) -> Chain:
        return Chain((*steps_of(self), *steps_of(other)))

    def __radd__(self, other: Transform) -> Chain:
        return Chain((*steps_of(other), *steps_of(self)))


Transform: TypeAlias = Joinable | Callable[[Any], Any]


class Op(Joinable):
    """One transform. ``_apply`` gives a sample, or a list of them unless it is one to one."""

    _one_to_one: ClassVar[bool] = True
    _user_code: ClassVar[bool] = False
    _by_chance = False  # Whether it is known to draw how many samples a row gives.

    def _apply(self, sample: Any) -> Any:
        raise NotImplementedError


class Cursor(Protocol):
    at: Any  # Which of a block's rows is at hand.


class BlockOp(Op):
    """A step that takes all the samples of a block at once."""

    _one_to_one = False
    _user_code = True

    def _apply_block(self, samples: list[tuple[int, Any]], cursor: Cursor) -> Iterator[Any]:
        """The results of ``(at, sample)`` pairs, which it must leave unchanged.

        A result, an error and ``rng()`` belong to the row that the step has put in ``cursor.at``.
        """
        raise NotImplementedError

    def _wants_priming(self, dataset: Any) -> bool:
        """Whether it needs a look at ``dataset`` first, and that look would use nothing up."""
        return False

    def _primed(self, samples: list[Any]) -> BlockOp:
        """A step like this one, which has seen ``samples``."""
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
    """Replace each sample by ``function(sample)``."""

    def _apply(self, sample: Any) -> Any:
        result = self.function(sample)
        if result is None:
            raise TypeError("it returned None. Return the sample, or to drop samples, use Filter.")
        return result


def steps_of(transform: Transform | None) -> tuple[Op, ...]:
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
