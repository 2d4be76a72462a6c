"""Rows of an Arrow column, in the form that suits the rule of its field."""

from __future__ import annotations

from typing import Any

from batchkit._collate._columns import Columns, Kept, samples_of
from batchkit._collate._rules import Drop, Hash, Keep, Rule, Rules
from batchkit._core._tensors import Array

from ._arrow_gather import ArrowColumn
from ._arrow_values import Traits


def rule_of(name: Any, rules: Rules | None) -> Rule | None:
    """``name`` is a column's key in a sample, or None if it lies deeper."""
    return rules.get(name) if rules and name and isinstance(name, str) and "" not in rules else None


def for_rules(
    column: ArrowColumn, which: Array, rows: Array, traits: Traits, rules: Rules | None, name: Any
) -> Columns:
    if rules is None:
        taken = column.take(which, rows)
        return samples_of(taken) if type(taken) is dict else taken
    if isinstance(rule := rule_of(name, rules), Drop):
        return [None] * len(rows)
    if isinstance(rule, Keep) or (rule is None and (traits.are_objects or traits.are_words)):
        values = column.values(which, rows)
        if rule is not None or traits.are_objects or any(values):
            return tuple.__new__(Kept, (values, not traits.hold_arrays))
        return _marked(values, traits.object_lists, True)
    taken = column.take(which, rows, isinstance(rule, Hash))
    lists = traits.object_lists
    return _marked(taken, lists, not traits.hold_arrays) if lists else taken


def _marked(column: Columns, lists: bool | dict[str, Any], own: bool) -> Columns:
    """Marks the ``object_lists``, since empty lists alone would be taken for lists of numbers."""
    if not isinstance(lists, dict):
        return Kept(samples_of(column), own) if lists else column
    if type(column) is not dict:
        values = samples_of(column)
        if any(value is None for value in values):
            return values
        column = {key: [row[key] for row in values] for key in lists}
    return {key: _marked(column[key], part, own) for key, part in lists.items()}
