"""The key of a source and a transform: a hash that changes whenever their rows could.

It is the hash of a pickle that is never loaded. The user's functions and classes are in it by
value, a library's by its release, and files by their sizes and times. Too much in a key costs a
comparison of the rows, whereas too little serves wrong ones, so in doubt there is no key.

A fingerprint (``_identity``) cannot serve as a key: it samples large data, leaves code out, and
must be the same on every machine and in every release.
"""

from __future__ import annotations

import copyreg
import functools
import hashlib
import json
import os
import pickle
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import name_type
from batchkit._core._own_code import names_in
from batchkit._core._tensors import as_numpy, owner
from batchkit._core._tree import class_names
from batchkit._random._held import Held
from batchkit._random._held_search import is_generator
from batchkit.transforms._chain import Op

from .._reader import reader_of
from .._source import Source
from ._code import NoKey, captured, form_of, is_own, is_own_function, library, members
from ._stamps import stamp, stamps, stamps_under

_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}
_LONGEST_PATH = 1024
_READS = re.compile(
    r"(url|im)?open|connect|imread|load(txt|mat|_(file|im.*|audio))?|(from|genfrom)(txt|file)|"
    r"read_(text|bytes|file|image|video|csv|json|parquet|table)|memmap|sf|soundfile|wavfile"
)
_SETS_UP = re.compile(r"__(post_)?init__|save.*|from_.*")  # These do not run for a row.


def key_of(numbered: Any, ops: Sequence[Op], held: Held, folder: str) -> str:
    """``held`` are the generators that are seeded for each row. Raises ``NoKey``."""
    if numbered is None:
        raise NoKey("the source is a stream")
    digest = hashlib.sha256()
    walk = _Walk(types.SimpleNamespace(write=digest.update), held)
    try:
        walk.dump((_contents(numbered), ops))
        walk.finish(folder)
    except NoKey:
        raise
    except Exception as error:  # An object's own pickling may raise anything.
        raise NoKey(f"a value cannot be hashed ({error!r:.200})") from error
    return digest.hexdigest()


def _contents(source: Any) -> Any:
    """All that decides a source's rows. One that does not declare it may read anything."""
    kind, reader = type(source), reader_of(source)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    if kind in (list, tuple, range) or name == "polars.DataFrame":
        return source
    if name == "torch.Subset":
        return name, _contents(source.dataset), source.indices
    if name == "torch.ConcatDataset":
        return name, list(map(_contents, source.datasets))
    if (declared := reader.made_of()) is None:
        raise NoKey(f"only reading a {name_type(kind)} tells what its rows are")
    return name, stamps(declared[0]), declared[1], list(map(_contents, reader.parts))


class _Walk(pickle.Pickler):
    def __init__(self, sink: Any, held: Held) -> None:
        super().__init__(sink, 5)
        self._seeds = held.seeds()
        self._names: set[str] = set()  # All that the user's code names.
        self._texts: list[str] = []  # Its constants.
        self._modules: list[types.ModuleType] = []
        self._folders: list[tuple[str | None, Any]] = []  # Perhaps; each with its attribute's name.
        self._reads = False  # Whether it seems to read files.
        self._names_a_file = False

    def finish(self, folder: str) -> None:
        """Add what counts only if the user's code names it, now that all of that is known."""
        done: set[tuple[str, str]] = set()
        while new := [(at, value) for at, value in self._attributes() if at not in done]:
            done.update(at for at, _ in new)
            self._note_folders((name, value) for (_, name), value in new)
            self.dump(new)
        if self._names & {"environ", "getenv"}:
            texts = [*self._texts, *(str(text) for _, text in self._folders)]
            self.dump([os.environ.get(text) for text in texts if text.isidentifier()])
        if "argv" in self._names:
            self.dump(sys.argv)
        self._stamp_paths(folder)

    def _stamp_paths(self, folder: str) -> None:
        paths = [path for name, path in self._folders if name is None or name in self._names]
        # Beside a file that is named whole lie logs and checkpoints, which do not count.
        paths += [text.rpartition(os.sep)[0] for text in self._texts if not os.path.isfile(text)]
        if "Path" in self._names or {"path", "join"} <= self._names:
            paths += self._texts
        named = sorted(set(map(os.fsdecode, paths)))
        folders = [path for path in named if path.strip(os.sep + ".") and os.path.isdir(path)]
        self.dump([stamps_under(path, folder) for path in folders])
        if self._reads and not folders:
            self.dump([self._file(text) for text in (*named, *self._texts)])
            # With an ending of its own, it may read a picture's label from the file beside it.
            derives = any(re.fullmatch(r"\.\w+", text) for text in self._texts)
            if derives or not self._names_a_file:
                raise NoKey("the transform seems to read files, and it is unclear which")

    def _file(self, text: str) -> bytes | None:
        """A transform may read the file that a row or a variable names."""
        if not os.path.isfile(text):
            return None
        self._names_a_file = True
        return ascii(stamp(text)).encode()

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        takes_any = bool(self._names & {"getattr", "vars", "__dict__", "attrgetter"})
        for module in self._modules:
            for name, value in vars(module).items():
                if name in self._names or (takes_any and not name.startswith("__")):
                    yield (module.__name__, name), value

    def _note_folders(self, named: Any) -> None:
        self._folders += [pair for pair in named if isinstance(pair[1], (str, os.PathLike))]

    def persistent_id(self, value: Any) -> Any:
        """For the built-in types that ``reducer_override`` is not asked about."""
        kind = type(value)
        if kind is str:
            if len(value) < _LONGEST_PATH and ("." in value[-13:-1] or os.sep in value):
                return self._file(value)
        elif kind is set or kind is frozenset:  # Their order differs between processes.
            return kind is set, sorted(value, key=repr)
        return None

    def reducer_override(self, value: Any) -> Any:
        parts = None if value is str else self._parts(value)
        # As a state, the parts come after the value is noted, so they may lead back to it.
        return NotImplemented if parts is None else (str, (), (parts,))

    def _parts(self, value: Any) -> Any:
        """What stands for a value, or None if its own pickle does."""
        kind = type(value)
        if kind is np.ndarray:
            return None
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            if is_own(value.__module__) or "<" in value.__qualname__:
                self._note_folders(members(value))
                return value.__name__, kind, value.__bases__, list(members(value))
            return _by_name(value.__module__, value.__qualname__)
        if issubclass(kind, types.ModuleType):
            if not is_own(value.__name__):
                return _by_name(value.__name__, "")
            self._modules.append(value)
            return value.__name__
        if kind in _WRAPPERS:
            return kind.__name__, [getattr(value, name) for name in _WRAPPERS[kind]]
        if kind is types.MappingProxyType:
            return dict(value)
        return self._object(value)

    def _function(self, function: types.FunctionType) -> Any:
        is_users = is_own_function(function)
        self._reads |= not is_users and bool(_READS.fullmatch(function.__qualname__))
        if not (is_users or function.__closure__ or "<" in function.__qualname__):
            return _by_name(function.__globals__["__name__"], function.__qualname__)
        texts: list[str] = []
        form, values = form_of(function.__code__, texts), captured(function)
        if not is_users:
            return form, values
        names = set(names_in(function.__code__))
        if not (_SETS_UP.fullmatch(function.__name__) or names & {"BytesIO", "StringIO"}):
            only_logs = "a" in texts and not any("read" in name for name in names)
            self._reads |= any(map(_READS.fullmatch, names - {"open" * only_logs}))
        self._names |= names
        self._texts += texts
        self._note_folders((None, value) for value in values.values())
        return form, values, texts

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if is_generator(value) and id(value) in self._seeds:
            return kind, self._seeds[id(value)]
        if issubclass(kind, Source) and not is_own(kind.__module__):
            return _contents(value)
        if issubclass(kind, os.PathLike) and not is_own(kind.__module__):
            return kind, str(value), self._file(os.fsdecode(value))
        if kind is np.memmap:
            return np.asarray(value)  # Its own pickle would copy it.
        if owner(value) is not None and not issubclass(kind, np.ndarray):
            # A tensor's own pickle holds its address.
            return kind, as_numpy(value, ""), getattr(value, "__dict__", None)
        if kind is functools.partial:
            self._note_folders((None, part) for part in (*value.args, *value.keywords.values()))
        elif callable(value) and (parts := _tokenizer(value)):
            return parts
        elif kind.__name__ == "Tokenizer" and "tokenizers.Tokenizer" in class_names(value):
            return kind, value.to_str(), value.encode_special_tokens  # Its pickle forgets the last.
        elif callable(value) and isinstance(name := _reduced(value), str):
            # Compiled code, which a pickle would only name.
            return _by_name(pickle.whichmodule(value, name), name)  # type: ignore[attr-defined]
        self._note_folders(getattr(value, "__dict__", {}).items())
        return None


def _reduced(value: Any) -> Any:
    reduce = copyreg.dispatch_table.get(type(value))
    return value.__reduce_ex__(5) if reduce is None else reduce(value)


def _tokenizer(value: Any) -> Any:
    """One of transformers, less what each call sets anew, so that using it leaves its key."""
    if "transformers.PreTrainedTokenizerBase" not in class_names(value):
        return None
    if (backend := getattr(value, "backend_tokenizer", None)) is None:
        return None
    model = {**json.loads(backend.to_str()), "truncation": None, "padding": None}
    rest = {name: part for name, part in vars(value).items() if part is not backend}
    return type(value), json.dumps(model), {**rest, "deprecation_warnings": None}


def _by_name(module: str, name: str) -> bytes:
    if is_own(module):
        raise NoKey(f"{module}.{name} is compiled, and not an installed library's")
    return f"{module} {name} {library(module)}".encode()
