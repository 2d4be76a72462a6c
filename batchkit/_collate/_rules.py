"""Field rules: how a user says that a field is to be collated."""

# Annotations are not postponed here: on Python 3.10, get_type_hints cannot evaluate KW_ONLY.
import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from batchkit._core._checks import whole_number
from batchkit._core._dtypes import as_dtype

from ._patterns import Patterns


def _check_names(**names: str | None) -> None:
    for argument, name in names.items():
        if name is not None and not isinstance(name, str):
            raise TypeError(f"{argument} is the name of a field to add, not {name!r}.")


def _settle_dtype(rule: "Stack | Pad") -> None:
    if rule.dtype is not None:
        dtype = as_dtype(rule.dtype)
        if dtype.shape:
            raise TypeError(f"dtype must be that of one value, with no shape, not {dtype}.")
        object.__setattr__(rule, "dtype", dtype)


def _check_missing(rule: "Stack | Pad | Ragged") -> None:
    if rule.missing is None:
        return
    try:
        value = np.asarray(rule.missing)
    except ValueError:
        value = np.array(None)
    if value.dtype.hasobject:
        raise TypeError(
            f"missing must be a number, or a list or array of them, not {rule.missing!r}."
        )
    if not value.ndim and not isinstance(rule, Stack):
        raise TypeError(
            f"missing stands for a whole row, so {type(rule).__name__} needs a list or an array, "
            f"not {rule.missing!r}.\nFor a row with no steps, pass missing=[]."
        )


def _settle_axis(rule: "Pad") -> None:
    several = isinstance(rule.axis, (tuple, list))
    given: Any = rule.axis if several else [rule.axis]
    axes = tuple(whole_number("axis", axis, -64) for axis in given)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name at least one axis, and each once, not {rule.axis!r}.")
    if rule.time_major and len(axes) > 1:
        raise ValueError(f"time_major puts one axis first, but axis={axes}. Pass only one.")
    object.__setattr__(rule, "axis", axes if several else axes[0])


@dataclass(frozen=True)
class Stack:
    """Stack the rows on a new first axis, as ``dtype`` if given.

    A cast may round to the nearest float; one that would change a value otherwise is an error.
    ``missing`` is the value for a row that holds None or a table's null, or lacks the key.

    If no row of a batch has the key, it is made from the rule's path. An integer path makes an
    integer key. A path that is text makes text keys, and its dots mean nesting, so ``"a.b"`` gives
    ``batch["a"]["b"]``. If whole batches may lack a key that holds a dot, or an integer key in a
    nested mapping, rename that key in a transform.

    A pattern makes no key. ``missing`` also serves a row that lacks the mapping around the key. It
    must have a row's shape, and as a numpy value it gives its dtype to a batch in which every row
    is missing. A field that is ``[]`` in every row is float64, or with ``Pad`` of the padding's
    type, or with ``Ragged`` int64.

    >>> import batchkit as bk
    >>> samples = [{"label": 3}, {"label": None}, {}]
    >>> bk.batchify(samples, fields={"label": bk.Stack(missing=-1)})["label"].tolist()
    [3, -1, -1]
    """

    dtype: Any = None
    _: KW_ONLY
    missing: Any = None

    def __post_init__(self) -> None:
        _settle_dtype(self)
        _check_missing(self)


@dataclass(frozen=True)
class Pad:
    """Pad each row's first axis with ``value``, on one ``side``, and stack the rows.

    The width is ``length``, or else the longest row's, rounded up to ``multiple_of``. With
    ``truncate``, a row longer than ``length`` is cut on that same side. ``mask`` and ``lengths``
    name fields to add beside this one: True where a step is real, and the count of such steps.
    ``time_major`` puts the padded axis first, in the mask too. ``dtype`` and ``missing`` are
    as for ``Stack``.

    ``axis`` pads another axis of the sample, or with a tuple several. The mask has those axes.

    >>> import numpy as np
    >>> import batchkit as bk
    >>> pictures = [{"x": np.ones((3, 2, 5))}, {"x": np.ones((3, 4, 1))}]
    >>> batch = bk.batchify(pictures, fields={"x": bk.Pad(axis=(1, 2), mask="real")})
    >>> tuple(batch["x"].shape), tuple(batch["real"].shape)
    ((2, 3, 4, 5), (2, 4, 5))
    """

    value: Any = 0
    _: KW_ONLY
    side: Literal["left", "right"] = "right"
    length: int | None = None
    multiple_of: int | None = None
    truncate: bool = False
    mask: str | None = None
    lengths: str | None = None
    time_major: bool = False
    dtype: Any = None
    axis: int | tuple[int, ...] = 0
    missing: Any = None

    @property
    def _axes(self) -> tuple[int, ...]:
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)

    def __post_init__(self) -> None:
        _settle_dtype(self)
        _settle_axis(self)
        _check_missing(self)
        _check_names(mask=self.mask, lengths=self.lengths)
        if self.value is None or np.ndim(self.value):
            raise TypeError(f"Pad's value must be a single number, not {self.value!r}.")
        if self.side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {self.side!r}.")
        if self.mask is not None and self.mask == self.lengths:
            raise ValueError(f"mask and lengths are both {self.mask!r}. Give them two names.")
        unit = 1 if self.multiple_of is None else whole_number("multiple_of", self.multiple_of, 1)
        if self.length is None:
            if self.truncate:
                raise ValueError("truncate=True needs the length to cut to: pass length=.")
        elif whole_number("length", self.length, 1) % unit:
            raise ValueError(f"length={self.length} is not a multiple of {unit}. Pass only one.")


@dataclass(frozen=True)
class Ragged:
    """Lay the rows end to end along their first axis.

    ``offsets`` names a field to add, such that row ``i`` is ``offsets[i]:offsets[i + 1]``.
    ``missing`` is as for ``Stack``.

    >>> import batchkit as bk
    >>> batch = bk.batchify([{"ids": [1]}, {"ids": [2, 3]}], fields={"ids": bk.Ragged("offsets")})
    >>> batch["ids"].tolist(), batch["offsets"].tolist()
    ([1, 2, 3], [0, 1, 3])
    """

    offsets: str | None = None
    _: KW_ONLY
    missing: Any = None

    def __post_init__(self) -> None:
        _check_missing(self)
        _check_names(offsets=self.offsets)


@dataclass(frozen=True)
class Hash:
    """Turn strings, bytes or integers into int64 from 1 to ``buckets - 1``, for an embedding table.

    The bucket is ``1 + XXH64(data) % (buckets - 1)``, with the seed 0. ``data`` is a string's UTF-8
    or an integer's decimal digits, so ``5``, ``"5"`` and ``b"5"`` share a bucket. None, NaN, a
    table's null and an absent key give 0. Lists are padded on the right with 0.

    >>> import batchkit as bk
    >>> samples = [{"city": "Oslo"}, {"city": None}, {"city": 5}, {"city": "5"}]
    >>> bk.batchify(samples, fields={"city": bk.Hash(1000)})["city"].tolist()
    [849, 0, 599, 599]
    """

    buckets: int

    def __post_init__(self) -> None:
        buckets = whole_number("buckets", self.buckets, 2)
        if buckets > 2**63:
            raise ValueError(f"buckets must be at most 2**63, to fit in int64, not {buckets}.")
        object.__setattr__(self, "buckets", buckets)


@dataclass(frozen=True)
class Keep:
    """Give the field as a list with one entry a sample."""


@dataclass(frozen=True)
class Drop:
    """Leave the field out. It may be missing from some samples."""


Rule: TypeAlias = Stack | Pad | Ragged | Hash | Keep | Drop | Callable[[list[Any]], Any]
Rules: TypeAlias = Mapping[str, Rule]
Fields: TypeAlias = Mapping[Any, Rule]
_CLASSES = Stack, Pad, Ragged, Hash, Keep, Drop


class IntegerPath(str):
    """The text of a path that was given as an integer, from which ``missing=`` can make the key."""


def see_only_numbers(rules: Rules | None) -> bool:
    """Whether a batch under these rules is the same for tensors, arrays and numpy's scalars."""
    return rules is not None and all(
        isinstance(r, (Stack, Pad, Ragged, Hash, Drop)) for r in rules.values()
    )


def packed_forms(rules: Rules) -> Callable[[str], str]:
    """By a field's path, the form in which it can wait for its rule."""
    return functools.partial(_packed_form, rules) if rules else lambda path: "packed"


def _packed_form(rules: Rules, path: str) -> str:
    rule = rules.match(path)[1] if type(rules) is Patterns else rules.get(path)
    if rule is None or isinstance(rule, (Stack, Hash)):
        return "packed"
    # The other rules must see each value as it was made, and not as a row of an array.
    return "dropped" if isinstance(rule, Drop) and rules.get(path) is rule else "listed"


class PartRules(Patterns):
    """The kinds of a loader's rules, for a reader whose columns are yet to be joined with others.

    It may choose the form of a column by them, but must neither drop a field nor make it.
    """


def for_parts(rules: Rules | None) -> Rules | None:
    return None if rules is None else _part_rules(tuple(rules), tuple(map(type, rules.values())))


@functools.lru_cache(64)
def _part_rules(paths: tuple[str, ...], kinds: tuple[type, ...]) -> Rules:
    models: dict[type, Rule] = {Hash: Hash(2), **dict.fromkeys([Stack, Pad, Ragged, Drop], Stack())}
    return PartRules({path: models.get(kind, Keep()) for path, kind in zip(paths, kinds)})


def rules_by_path(fields: Fields | None) -> dict[str, Rule]:
    """A user's ``fields``, checked, with every path as text."""
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"fields must map paths to rules, as in {{'ids': bk.Pad()}}, not {fields!r}.\n"
            "The path '' is the whole sample."
        )
    rules = {}
    for path, rule in fields.items():
        if isinstance(rule, type) and issubclass(rule, _CLASSES):
            call = "Hash(buckets)" if issubclass(rule, Hash) else f"{rule.__name__}()"
            raise TypeError(f"fields[{path!r}] is a class. Write bk.{call}.")
        if not (isinstance(rule, _CLASSES) or callable(rule)):
            raise TypeError(
                f"fields[{path!r}] must be Stack, Pad, Ragged, Hash, Keep, Drop or a function of "
                f"the list of values, not {rule!r}."
            )
        if str(path) in rules:
            raise ValueError(f"fields has two rules for the path {str(path)!r}. Keep one.")
        is_integer = type(path) in (int, IntegerPath) or isinstance(path, np.integer)
        rules[IntegerPath(path) if is_integer else str(path)] = rule
    if isinstance(rules.get(""), Drop):
        raise ValueError("Drop() on the path '' would drop the whole sample. Name a field.")
    return Patterns(rules) if any("*" in path for path in rules) else rules
