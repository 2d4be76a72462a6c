"""``Decoder``: what every ``Decode`` does with fields, and with the source that it is bound to."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from batchkit._core._entries import Entries
from batchkit.sources._combined import with_leaves
from batchkit.sources._folder import unread
from batchkit.sources._undecoded import fetched, recordings, with_files
from batchkit.transforms._chain import Op
from batchkit.transforms._fields import Rename
from batchkit.transforms._paths import field_at, keys_to, with_field

from ._file import BadFile, are_several, called, file_of, no_file


class Decoder(Op):
    """The result takes the file's place, under the name ``to`` if there is one.

    The file stays beside it only if a later ``Decode`` of the chain reads it.
    """

    _noun: ClassVar[str]  # What errors call a file.
    _reads_parts: ClassVar[bool] = False  # Whether a Folder had better give paths than bytes.
    _keeps_file = False
    _fetches = False  # Whether it opens the addresses that `datasets` would have opened.

    def __init__(self, field: str | int, to: str | None) -> None:
        if not isinstance(field, (str, int)):
            raise TypeError(
                f"field must be one field's name, or its place in a tuple, not {field!r}.\n"
                f"Use one Decode for each field. Give bare {self._noun}s a name, as in "
                "{'file': data}."
            )
        if not (to is None or isinstance(to, str)):
            raise TypeError(f"to must be the name of the result's field, not {to!r}.")
        self._field, self._to = field, to
        self._names: list[Any] = field.split(";") if isinstance(field, str) else [field]

    def __call__(self, sample: Any) -> Any:
        """The sample with its file decoded."""
        return self._apply(sample)

    def _get(self, sample: Any) -> Any:
        """The field's value in a sample, or its column among columns."""
        if isinstance(sample, (tuple, list)) and isinstance(self._field, int):
            return sample[self._field]
        values = [field_at(sample, keys) for keys in self._places(sample)]
        return next((value for value in values if value is not None), None)

    def _places(self, sample: Any) -> list[list[Any]]:
        if len(self._names) == 1 or not isinstance(sample, Mapping) or self._field in sample:
            return [keys_to(sample, self._field)]
        places = []
        for name in self._names:
            with contextlib.suppress(LookupError, TypeError):
                places.append(keys_to(sample, name))
        if not places:
            raise LookupError(f"there is none of the fields {self._names}, only {list(sample)}.")
        return places

    def _put(self, sample: Any, result: Any) -> Any:
        """A copy of a sample, or of columns, with the result."""
        if isinstance(sample, (tuple, list)):
            if self._to is not None:
                raise TypeError(f"to={self._to!r} needs a mapping, and the sample is a tuple.")
            return with_item(sample, int(self._field), result)
        places = self._places(sample)
        if self._to is None and (len(self._names) == 1 or self._field in sample):
            return with_field(sample, places[0], result)
        target = _keys_for(sample, self._names[0] if self._to is None else self._to)
        for keys in () if self._keeps_file else places:
            rest = {k: v for k, v in field_at(sample, keys[:-1]).items() if k != keys[-1]}
            sample = with_field(sample, keys[:-1], rest)
        return with_field(sample, target, result)

    def _each(self, sample: Any, decode: Callable[[Any, int | None], Any]) -> Any:
        """``decode(value, None)``, or for a list of files the list of ``decode(value, place)``."""
        value = self._get(sample)
        if not are_several(value):
            with self._naming(sample, value):
                return decode(value, None)
        results = Entries()
        for entry, one in enumerate(value):
            with self._naming(sample, one, entry):
                results.append(decode(one, entry))
        return results

    def _file(self, value: Any) -> bytes | str:
        """The bytes or the path of a value that must be a file."""
        file = file_of(value)
        if file is None:
            raise no_file(value)
        is_address = self._fetches and isinstance(value, Mapping) and isinstance(file, str)
        return fetched(str(file)) if is_address and "://" in str(file) else file

    @contextlib.contextmanager
    def _naming(self, sample: Any, value: Any, entry: int | None = None) -> Iterator[None]:
        """Turns a ``BadFile`` into an error that says which file it is."""
        try:
            yield
        except BadFile as error:
            place = "" if entry is None else f"entry {entry} of "
            raise ValueError(
                f"the {called(self._noun, value, sample)} in {place}field {self._field!r} {error}"
            ) from error.__cause__

    def _bind(self, dataset: Any, earlier: Sequence[Op], later: Sequence[Op]) -> tuple[Op, Any]:
        op = copy.copy(self)
        sharing = [
            at
            for at, other in enumerate(later)
            if isinstance(other, Decoder) and set(other._names) & set(self._names)
        ]
        op._keeps_file = bool(sharing) and self._to is not None
        if not self._reads_parts:
            return op, dataset
        names = set(self._names)
        for other in reversed(earlier):
            if isinstance(other, Rename):
                old = {new: old for old, new in other.names.items()}
                names = {old.get(name, name) for name in names}
        # The user's own code must find bytes in a Folder's rows.
        meanwhile = [*earlier, *later[: sharing[-1] if op._keeps_file else 0]]
        takes_paths = "data" in names and not any(other._user_code for other in meanwhile)
        columns = names | {str(name).partition(".")[0] for name in names}

        def adapted(source: Any) -> Any:
            found = {name: kinds for name, kinds in recordings(source).items() if name in columns}
            for feature in (feature for kinds in found.values() for feature in kinds):
                op._fetches = True
                op._heed(feature)
            return unread(source) if takes_paths and not found else with_files(source, found)

        return op, with_leaves(dataset, adapted)

    def _heed(self, feature: Any) -> None:
        """On the bound copy: take note of the ``datasets.Audio`` or ``Video`` that it replaces."""


def with_item(sample: Sequence[Any], place: int, value: Any) -> Any:
    """A copy of a tuple or a list, of the same class, with another value in one place."""
    items = list(sample)
    items[place] = value
    make: Any = getattr(sample, "_make", type(sample))
    return make(items)


def _keys_for(sample: Any, path: str) -> list[Any]:
    """The keys of a field that may be new."""
    head, dot, rest = path.partition(".")
    if dot and path not in sample and isinstance(sample.get(head), Mapping):
        return [head, *_keys_for(sample[head], rest)]
    return [path]
