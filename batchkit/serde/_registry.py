"""Users' own types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._errors import SerdeError, name_type
from batchkit._core._tree import ATOMS

_T = TypeVar("_T")
_FIXED = ATOMS | {list, dict, tuple, np.ndarray, Batch, TupleBatch}


class Registration(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


by_class: dict[type, Registration] = {}
by_name: dict[str, Registration] = {}


def register(
    cls: type[_T], name: str, encode: Callable[[_T], Any], decode: Callable[[Any], _T]
) -> None:
    """Teach serde, and so a loader's workers, the exact type ``cls``.

    ``encode`` turns an instance into any value that serde knows, and ``decode`` turns that back.
    ``name`` is stored in the bytes, so it must stay the same for as long as they are read.
    """
    if not (isinstance(cls, type) and isinstance(name, str) and name):
        raise TypeError(f"register takes a class and a name, not {cls!r} and {name!r}.")
    if not (callable(encode) and callable(decode)):
        raise TypeError("encode and decode must be functions.")
    if cls in _FIXED:
        raise SerdeError(f"the encoding of {name_type(cls)} is fixed.\nRegister a class of yours.")
    taken = by_name.get(name)
    # A notebook cell that runs again makes a new class of the same name.
    if taken is not None and name_type(taken.cls) != name_type(cls):
        raise SerdeError(
            f"the name {name!r} is registered for {name_type(taken.cls)}.\nChoose another."
        )
    by_class[cls] = by_name[name] = Registration(cls, name, encode, decode)
