"""Which row of the collation table a value belongs to."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from itertools import chain
from typing import Any

from batchkit._core._entries import Entries
from batchkit._core._errors import name_type
from batchkit._core._tensors import owner
from batchkit._core._tree import is_dataclass, is_namedtuple

from ._field import Field
from ._numbers import is_number_type, null_in_list

NUMBERS = "numbers"
OBJECT = "an object"
EMPTY = "an empty list"
MAPPING = "a mapping"
TUPLE = "a tuple"
PARTS = "a list of arrays or mappings"

_TEXT = frozenset({str, bytes, type(None)})
_LISTS = frozenset({list, type(None)})


def common_kind(values: list[Any], field: Field) -> str:
    """The kind that all rows have. Which row comes first makes no difference."""
    types = set(map(type, values))
    if types <= _TEXT:
        return OBJECT
    if types <= _LISTS and any(values):
        items = chain.from_iterable(filter(None, values))
        if _TEXT.issuperset(map(type, items)):
            return OBJECT
    if types == {list} and all(values) and _start_with_parts(values):
        return PARTS
    if not any(issubclass(kind, list) for kind in types):  # Then the type alone tells.
        found = set(map(_kind, dict(zip(map(type, values), values)).values()))
        if len(found) == 1:
            return found.pop()
    kinds = [_kind(value) for value in values]
    model = next((at for at, kind in enumerate(kinds) if kind != EMPTY), None)
    if model is None:
        return NUMBERS
    for at, kind in enumerate(kinds):
        if kind != kinds[model] and not (
            kind == EMPTY and kinds[model] in (NUMBERS, OBJECT, PARTS)
        ):
            for one_at, other_at in (at, model), (model, at):
                if kinds[other_at] == NUMBERS and _has_none_inside(values[one_at]):
                    raise null_in_list(field, one_at)
            one, other = _describe(values[model], kinds[model]), _describe(values[at], kind)
            advice = (
                f"{field.fill} {field.keep}" if {one, other} == {NUMBERS, "None"} else field.keep
            )
            raise field.error(field.unequal("holds", one, model, other, at), advice)
    return kinds[model]


def _start_with_parts(lists: list[Any]) -> bool:
    """As samples like ``[picture, label]`` do."""
    firsts = list(map(operator.itemgetter(0), lists))
    one_of_each = dict(zip(map(type, firsts), firsts)).values()
    return all(not isinstance(x, (list, tuple)) and _list_kind([x]) == PARTS for x in one_of_each)


def is_numbers(value: Any) -> bool:
    return _kind(value) in (NUMBERS, EMPTY)


def _kind(value: Any) -> str:
    if is_number_type(type(value)) or owner(value) is not None:
        return NUMBERS
    if isinstance(value, Mapping):
        return MAPPING
    if is_namedtuple(value) or is_dataclass(value):
        # zarr's handles are dataclasses, whose fields say where the values are.
        is_handle = type(value).__module__.startswith("zarr.")
        return OBJECT if is_handle else f"a {name_type(type(value))}"
    if isinstance(value, tuple):
        return TUPLE
    if isinstance(value, list):
        return OBJECT if type(value) is Entries else _list_kind(value)
    return OBJECT


def _list_kind(items: list[Any] | tuple[Any, ...]) -> str:
    if items and all(map(is_number_type, set(map(type, items)))):
        return NUMBERS
    kinds = set()
    for item in items:
        if isinstance(item, list) or type(item) is tuple:
            kinds.add(_list_kind(item))
        elif is_number_type(type(item)):
            kinds.add(NUMBERS)
        elif type(item) not in _TEXT and (isinstance(item, Mapping) or owner(item) is not None):
            return PARTS
        else:
            kinds.add(OBJECT)
    return next((kind for kind in (PARTS, OBJECT, NUMBERS) if kind in kinds), EMPTY)


def _has_none_inside(value: Any) -> bool:
    return isinstance(value, list) and any(x is None or _has_none_inside(x) for x in value)


def _describe(value: Any, kind: str) -> str:
    if kind != OBJECT:
        return kind
    if isinstance(value, list):
        return "a list that is not all numbers"
    return "None" if value is None else f"a {name_type(type(value))}"
