"""``*`` in the paths of ``fields``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from batchkit._core._errors import CollateError

_MOST_REMEMBERED = 1 << 14


class Patterns(dict[str, Any]):
    """Rules by path, some of which hold ``*``. ``get`` gives the rule of a field."""

    def __init__(self, rules: Mapping[str, Any]) -> None:
        super().__init__(rules)
        self._patterns = {
            path: re.compile(".*".join(map(re.escape, path.split("*"))), re.DOTALL)
            for path in rules
            if "*" in path
        }
        self._around = {path[:at] for path in rules for at, sign in enumerate(path) if sign == "."}
        self._matches: dict[str, tuple[list[str], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Patterns, (dict(self),)

    def get(self, path: str, default: Any = None, /) -> Any:
        """A pattern passes over a field that another path leads into."""
        rule = super().get(path) if path in self._around else self.match(path)[1]
        return default if rule is None else rule

    def match(self, path: str) -> tuple[list[str], Any]:
        """The patterns that match a field, and the rule that wins."""
        found = self._matches.get(path)
        if found is None:
            if len(self._matches) > _MOST_REMEMBERED:
                self._matches.clear()
            fitting = [text for text in self._patterns if path and self._covers(text, path)]
            rule = self[path] if path in self else self._narrowest(fitting, path)
            found = self._matches[path] = fitting, rule
        return found

    def _covers(self, pattern: str, path: str) -> bool:
        return self._patterns[pattern].fullmatch(path) is not None

    def _narrowest(self, fitting: list[str], path: str) -> Any:
        left = [
            one
            for one in fitting
            if not any(self._covers(one, it) and not self._covers(it, one) for it in fitting)
        ]
        for other in left[1:]:
            if not _are_equal(self[other], self[left[0]]):
                raise CollateError(
                    f"field {path!r} matches both {left[0]!r} and {other!r}, whose rules differ.\n"
                    f"Give it a rule of its own, as in fields={{{path!r}: ...}}."
                )
        return self[left[0]] if left else None


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except ValueError:  # They hold arrays.
        return False
