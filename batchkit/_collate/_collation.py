"""Walking the samples of one batch, field by field.

Rows come as a list of samples or as ``Columns``, and both walks must give the same batch. At each
field the kernel is tried first. It declines all but the common cases, so promotion and every error
belong to the numpy path. The arrays of the result lie in the arena, but for small kept ones, and
share nothing with the source. One that was already written there, through ``empty``, is not copied.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchkit._core._dtypes import DType, native
from batchkit._core._errors import BackendError, CollateError, name_rows, user_failure
from batchkit._core._subclasses import remember, subclass_of
from batchkit._core._tensors import Array, are_opaque, as_numpy
from batchkit._core._tree import (
    UNCHANGING,
    children,
    is_dataclass,
    is_namedtuple,
    join,
    make_dataclass,
    map_changing,
    rebuild,
)
from batchkit._memory._arena import HEAP, Arena

from . import _arrays, _compiled, _kinds, _missing
from ._casts import plain_cast
from ._columns import Columns, Gapped, Kept, Made, Taken, is_plain, samples_of
from ._field import Field
from ._guard import Guard, Loan
from ._hashing import hashed
from ._numbers import is_number_type
from ._pad_axes import pad_axes
from ._patterns import Patterns
from ._rules import Drop, Hash, Keep, Pad, Ragged, Rule, Stack
from ._snapshot import snapshot, with_own_items
from ._tensor_views import as_views, quick_stack

_KINDS = _compiled.kernel.Kinds(
    (Taken, Gapped, Kept, Made),
    (Stack, Keep),
    (join, plain_cast, _missing.filled_dtype),
    frozenset(kind for kind in UNCHANGING if not is_number_type(kind)),
    UNCHANGING,
)


class Collation:
    """Makes one batch of numpy arrays in ``arena``. ``rows`` are the source rows, for errors."""

    guard: Guard | None = None
    order: list[int] | None = None  # Of the samples, if ``by_function`` has sorted them in place.

    def __init__(self, rules: Mapping[str, Rule], arena: Arena, rows: Sequence[int] | Array):
        self.arena = arena
        self._rules = rules
        self._rows = rows
        self._seen: dict[str, None] = {}
        self._nests = bool(rules) and "." in "".join(rules)
        self._lent: dict[int, Array] = {}

    @functools.cached_property
    def _optional(self) -> list[str]:
        return _missing.optional_paths(self._rules)

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        """Memory of the batch: as a column with no rule, ``of_columns`` does not copy it."""
        array = self.arena.empty(shape, dtype if isinstance(dtype, np.dtype) else np.dtype(dtype))
        self._lent[id(array)] = array
        return array

    def own(self, arrays: list[Array]) -> None:
        """Take these arrays, which nothing else refers to, as if ``empty`` had made them."""
        self._lent.update(zip(map(id, arrays), arrays))

    def of_samples(self, samples: list[Any]) -> Any:
        return self._whole(samples, self._values)

    def of_columns(self, columns: Columns) -> Any:
        """The batch that ``of_samples`` would make of ``samples_of(columns)``."""
        return self._whole(columns, self._columns)

    def by_function(
        self,
        function: Callable[[list[Any]], Any],
        values: list[Any],
        path: str | None = None,
        are_fresh: bool = False,
    ) -> Any:
        """A field by its function, or with no ``path`` the batch by ``collate_fn``.

        Values that ``are_fresh`` were made for this batch, and need no copy to guard them.
        """
        loan, given = Loan(self.guard), values
        try:
            if not are_fresh:
                _compiled.kernel.warm(values, 0, len(values))
                given = snapshot(values, loan.up_to, loan.lend)
            made = function(left := given.copy())
        except Exception as error:
            loan.failed()
            name = "collate_fn" if path is None else f"the function for field {path!r}"
            raise user_failure(f"{name} failed on {name_rows(self._rows)}", error) from error
        finally:
            loan.end()
        if not path:
            self.order = _order(given, left)
        return self.adopt(made, path or "")

    def adopt(self, tree: Any, path: str) -> Any:
        """A tree whose arrays are ours: numpy, in the arena, and shared with no source."""
        if type(tree) is list:
            kernel, tree = _compiled.kernel, as_views(tree)
            # An arena knows only whole arrays, so it would copy these again.
            copies = kernel.copy_arrays(tree, HEAP.empty) or kernel.copy_word_arrays(tree)
            if copies or are_opaque(tree):
                return copies or tree.copy()
        try:
            # A copy of an array that is the batch's already would forget its tensor's class.
            if not (path or self._lent) and (parts := _with_array_lists(tree)):
                return rebuild(tree, {k: self.adopt(v, join("", k)) for k, v in parts.items()})
            return map_changing(self._adopted, tree, path)
        except RecursionError:
            raise self._too_deep("bk.transforms.Select") from None

    def _adopted(self, value: Any, path: str) -> Any:
        if self._lent.pop(id(value), None) is not None:
            return value
        if type(value) is np.ndarray and value.dtype.isbuiltin == 1 and value.dtype.kind != "O":
            return self.arena.copy(value)
        if isinstance(value, np.void):  # A record is a view on its array.
            return value.copy()
        try:
            array = as_numpy(value, path)
        except BackendError:  # Sparse, ragged or masked: it stays what it is.
            return snapshot(value)
        if array is None:
            return value
        copied = with_own_items(self.arena.copy(array, native(array.dtype)))
        return copied if array is value else remember(copied, subclass_of(value))

    def _too_deep(self, means: str) -> CollateError:
        return CollateError(
            f"a sample among {name_rows(self._rows)} contains itself, or is nested too deeply."
            f"\nLeave that field out with {means}."
        )

    def _whole(self, node: Any, each: Callable[[Any, str], Any]) -> Any:
        try:
            if not self._rules:
                return each(node, "")
            tree, added = self._field(node, "", self._rules.get(""), each)
        except RecursionError:
            raise self._too_deep("bk.Drop()") from None
        if added:
            raise _nowhere_to_add(Field("", self._rows), added)
        if type(self._rules) is not Patterns and self._rules.keys() <= self._seen.keys():
            return tree
        for path, rule in self._rules.items():
            if "*" in path and path in self._seen:
                self._check_name_or_pattern(path)
            if path not in self._seen and not self._is_matched(path):
                known = (
                    ", ".join(map(repr, sorted(filter(None, self._seen)))) or "only '', the whole"
                )
                rare = " If whole batches may lack it, use bk.transforms.Select instead."
                raise CollateError(
                    f"fields has a rule for {path!r}, which matches nothing in "
                    f"{name_rows(self._rows)}.\nThe paths there are: {known}."
                    + (rare if isinstance(rule, Drop) else "")
                )
        return tree

    def _check_name_or_pattern(self, path: str) -> None:
        """A field has this very name, so the rule may be meant for it alone."""
        rules = self._rules
        assert isinstance(rules, Patterns)
        for other in self._seen:
            if (
                other not in rules
                and path in rules.match(other)[0]
                and rules.get(other) is rules[path]
            ):
                raise CollateError(
                    f"fields has a rule for {path!r}, which is both the name of a field and a "
                    f"pattern that matches {other!r}.\nGive {other!r} a rule of its own, or "
                    f"rename {path!r} in a transform."
                )

    def _is_matched(self, pattern: str) -> bool:
        rules = self._rules
        return type(rules) is Patterns and any(pattern in rules.match(at)[0] for at in self._seen)

    def _rule(self, path: str, node: Any) -> Rule | None:
        rules = self._rules
        rule = rules.get(path)
        if rule is None and type(rules) is Patterns and (passed := rules.match(path)[1]):
            # The path "a.b" may be a key of its own, beside an "a" that has no parts.
            return None if any(map(_has_parts, samples_of(node))) else passed
        return rule

    def _values(self, values: list[Any], path: str) -> Any:
        kernel = _compiled.kernel
        fields = None if self._rules else kernel.stack_fields(values, self.arena.empty)
        if fields is not None:
            for key, part in fields.items() if list in map(type, fields.values()) else ():
                if type(part) is list:
                    objects = kernel.as_objects(part, _KINDS)
                    fields[key] = objects or self._values(part, join(path, key))
            return fields if type(values[0]) is dict else tuple(fields.values())
        stacked = quick_stack(values, self.arena.empty)
        if stacked is not None:
            return stacked
        columns = kernel.split(values)
        if columns is not None:
            return self._container(values[0], columns, path, self._values)
        field = Field(path, self._rows)
        kind = _kinds.common_kind(values, field)
        if kind == _kinds.NUMBERS:
            return _arrays.stack(values, field, self.arena)
        if kind == _kinds.OBJECT:
            return self.adopt(values, path)
        return self._container(values[0], self._split(values, field, kind), path, self._values)

    def _columns(self, node: Any, path: str) -> Any:
        if type(node) is dict:
            return self._container(node, node, path, self._columns)
        if type(node) is np.ndarray:
            if self._lent.pop(id(node), None) is not None and is_plain(node):
                return node
            node = Taken([node])
        if type(node) is Taken:
            stacked = node.stacked(self.arena.empty)
            return self._values(node.values(), path) if stacked is None else stacked
        if type(node) is list:
            return self._values(node, path)
        if type(node) is Kept:
            return node.values if node.own else self.adopt(node.values, path)
        if type(node) is Gapped:
            return self._values(node.values(), path)
        return self._container(node, dict(enumerate(node)), path, self._columns)

    def _split(self, values: list[Any], field: Field, kind: str) -> dict[Any, list[Any]]:
        is_sequence = type(first := values[0]) is list or is_namedtuple(first)
        if is_sequence and len(set(map(type, values))) == len(set(map(len, values))) == 1:
            return dict(zip(children(first) or (), map(list, zip(*values))))
        parts: list[Any] = values if kind == _kinds.MAPPING else list(map(children, values))
        keys = dict.fromkeys(itertools.chain.from_iterable(parts))
        for key in keys:
            having = list(map(operator.contains, parts, itertools.repeat(key)))
            if all(having):
                continue
            path = join(field.path, key)
            if isinstance(self._rules.get(path), Drop):
                continue
            if kind == _kinds.MAPPING and self._may_lack(path):
                parts = [part if key in part else {**part, key: None} for part in parts]
                continue
            at, missing = having.index(True), having.index(False)
            if kind in (_kinds.TUPLE, _kinds.PARTS):
                what = field.unequal("has length", len(parts[at]), at, len(parts[missing]), missing)
                raise field.error(what, field.keep)
            inner = Field(path, self._rows)
            fill = f" {inner.fill}" if _kinds.is_numbers(parts[at][key]) else ""
            raise inner.error(
                f"is in row {self._rows[at]} but not in row {self._rows[missing]}, "
                f"which has the keys {list(parts[missing])}",
                f"Give every sample the same keys, or to leave it out, {inner.passing('Drop()')}"
                + fill,
            )
        return {key: [part[key] for part in parts if key in part] for key in keys}

    def _may_lack(self, path: str) -> bool:
        return _missing.fills_gaps(self._rules.get(path)) or _missing.leads_to(path, self._optional)

    def _container(
        self, like: Any, columns: dict[Any, Any], path: str, each: Callable[[Any, str], Any]
    ) -> Any:
        if self._rules:
            parts = self._ruled_parts(like, columns, path, each)
        else:
            parts, left = self._usual(columns, None, path)
            for key in left:
                parts[key] = each(columns[key], join(path, key))
        # A Batch among the samples is a mapping like any other: its own rows no longer apply.
        if isinstance(like, (dict, Mapping)):
            return parts
        if not isinstance(like, (list, tuple)):
            # Attributes beyond the fields are the first sample's, not the batch's.
            return make_dataclass(type(like), parts.items())
        plain_tuple = isinstance(like, tuple) and not is_namedtuple(like)
        return tuple(parts.values()) if plain_tuple else rebuild(like, parts)

    def _usual(
        self, columns: dict[Any, Any], rule_of: Callable[[str], Any] | None, path: str
    ) -> tuple[dict[Any, Any], Iterable[Any]]:
        """The fields in their order, and the keys of those that the kernel has not made."""
        return _compiled.kernel.usual_fields(
            columns,
            rule_of,
            path,
            not self._nests,
            self._seen,
            self._lent,
            self.arena.empty,
            _KINDS,
        ) or (dict(columns), columns)

    def _ruled_parts(
        self, like: Any, columns: dict[Any, Any], path: str, each: Callable[[Any, str], Any]
    ) -> dict[Any, Any]:
        fixed = type(like) is not dict and (is_namedtuple(like) or is_dataclass(like))
        may_lack = path or not self._rules.keys() <= columns.keys()
        if may_lack and self._optional and isinstance(like, Mapping):
            absent = _missing.absent_keys(path, columns, self._optional)
            columns = {**columns, **{key: [None] * len(self._rows) for key in absent}}
        parts, left = self._usual(columns, self._rules.get, path)
        beside: dict[Any, Any] = {}
        for key in left:
            inner, node = join(path, key), columns[key]
            rule = self._rule(inner, node)
            if isinstance(rule, Drop):
                self._seen[inner] = None
                if fixed:
                    parts[key] = None
                else:
                    del parts[key]
                continue
            parts[key], added = self._field(node, inner, rule, each)
            if added and fixed:
                raise _nowhere_to_add(Field(inner, self._rows), added)
            for name in added:
                dropped = isinstance(self._rules.get(join(path, name)), Drop)
                if name in beside or (name in columns and not dropped):
                    raise Field(inner, self._rows).error(
                        f"is to add the field {name!r}, but there is one already",
                        f"Choose another name, or drop the old one with "
                        f"{{{join(path, name)!r}: bk.Drop()}}.",
                    )
            beside.update(added)
        parts.update(beside)
        return parts

    def _field(
        self, node: Any, path: str, rule: Rule | None, each: Callable[[Any, str], Any]
    ) -> tuple[Any, dict[str, Array]]:
        """One field, by its rule if it has one, and the fields that the rule adds."""
        self._seen[path] = None
        if rule is None:
            if self._nests and _missing.leads_to(path, self._optional):
                node = _with_mappings(node)
            return each(node, path), {}
        kind = type(node)
        if kind is Made:
            return node.array, {}
        if kind is np.ndarray:
            node, kind = Taken([node]), Taken
        if callable(rule):
            present = node.present if kind is Gapped else node
            are_fresh = type(present) is Taken and present.gives_copies()
            return self.by_function(rule, samples_of(node), path, are_fresh), {}
        if kind is Kept and node.own and isinstance(rule, Keep):
            return node.values, {}
        field = tuple.__new__(Field, (path, self._rows))
        is_lazy = kind is Taken or (kind is Gapped and _missing.fills_gaps(rule))
        values = node if is_lazy or kind is list else samples_of(node)
        if isinstance(rule, Stack):
            if rule.missing is None:
                return _arrays.stack(values, field, self.arena, rule.dtype), {}
            return _missing.stacked(values, rule, field, self.arena), {}
        if isinstance(rule, Keep):
            is_own = kind is Taken and node.gives_scalars()
            return node.values() if is_own else self.adopt(samples_of(values), path), {}
        if isinstance(rule, Hash):
            return hashed(values, rule.buckets, field, self.arena), {}
        if isinstance(rule, (Pad, Ragged)) and rule.missing is not None:
            values = _missing.filled(values, rule, field)
        if isinstance(rule, Pad) and rule.axis != 0:
            return pad_axes(samples_of(values), field, self.arena, rule)
        if isinstance(rule, Pad):
            return _arrays.pad(values, field, self.arena, rule)
        assert isinstance(rule, Ragged)
        return _arrays.ragged(values, field, self.arena, rule)


def _with_array_lists(tree: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict or a tuple, if one of them seems to be a list of arrays."""
    for part in tree.values() if type(tree) is dict else tree if type(tree) is tuple else ():
        if type(part) is list and part and np.ndarray in (type(part[0]), type(part[-1])):
            return children(tree)
    return None


def _has_parts(value: Any) -> bool:
    return children(value) is not None and not _kinds.is_numbers(value)


def _with_mappings(node: Any) -> Any:
    """A column in which None stands for a mapping that lacks every key."""
    if type(node) in (dict, tuple):
        return node
    return [{} if value is None else value for value in samples_of(node)]


def _nowhere_to_add(field: Field, added: Mapping[str, Any]) -> CollateError:
    return field.error(
        f"has no dict or plain tuple around it to take the new field {next(iter(added))!r}",
        "Make each sample a dict, for example with transform=.",
    )


def _order(given: Sequence[Any], left: Sequence[Any]) -> list[int] | None:
    """Where in ``given`` each item of ``left`` was, if user code has put them in another order."""
    if len(left) != len(given) or all(map(operator.is_, given, left)):
        return None
    places: dict[int, list[int]] = {}
    for at in reversed(range(len(given))):
        places.setdefault(id(given[at]), []).append(at)
    order = [places[id(item)].pop() for item in left if places.get(id(item))]
    return order if len(order) == len(given) else None
