"""Keeping a source and user code from changing each other's values.

User code gets a copy of each sample. Copying a long recording to take a window of it would be far
too slow, so a large array is only lent, and writing to it is refused. The task is then done again
with copies, as are all later ones. Code may also swallow the refusal, so the first few large arrays
are copied, and lent only if they come back unchanged.

The other way round, a source or a transform may refill one buffer for each row. That shows as two
samples with one address, and from then on each sample is copied as soon as it is made.
"""

from __future__ import annotations

import contextlib
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import BackendError
from batchkit._core._tensors import Array, as_numpy

from ._snapshot import shares_memory, snapshot

_COPIED_BYTES = 1 << 20
# The first samples are copied while they are compared, so that a row is seldom read twice.
_TRIAL = 8
_TRIAL_BYTES = 64 << 20
# A large array that all samples share is rather a recording than a buffer. It is copied only if it
# differs between two samples, which after the trial is judged by this many values from all over it.
_COMPARED = 1024


class Again(BaseException):
    """The task must be done again, since the guard has become stricter."""


class Refused(Again):
    """User code may have wanted to write to an array that it was lent."""


class Guard:
    """What is known of one pipeline's user code. Without ``redoes``, it never raises ``Again``."""

    def __init__(self, *, redoes: bool = False, watches_reads: bool = True) -> None:
        self.lends = redoes
        self.untried = _TRIAL_BYTES  # What is still to be copied before anything is lent.
        self.reads = Refills(redoes) if watches_reads else None
        self.results = Refills(redoes)


class Loan:
    """Until ``end``, ``snapshot(sample, loan.up_to, loan.lend)`` is safe to give to user code."""

    __slots__ = ("_guard", "_mode", "_tried", "lent", "up_to")

    def __init__(self, guard: Guard | None) -> None:
        self.up_to = _COPIED_BYTES if guard is not None and guard.lends else sys.maxsize
        self._guard = guard
        self._mode: Any = None
        self._tried: tuple[tuple[Any, Any], ...] = ()
        self.lent: list[Any] = []

    def end(self) -> None:
        if self._mode is not None:
            self._mode.__exit__(None, None, None)
        if self._tried and self._guard and any(_bytes(a) != _bytes(b) for a, b in self._tried):
            self._guard.lends = False

    def failed(self) -> None:
        """User code has raised. Libraries refuse a read-only array with errors of any kind."""
        if self.lent:
            raise Refused

    def lend(self, value: Any) -> Any:
        torch, guard = sys.modules.get("torch"), self._guard
        if not hasattr(value, "nbytes"):  # A picture's file, from a list or from user code.
            return value.copy() if guard is not None and guard.reads is None else value
        assert guard is not None
        if guard.untried > 0:
            guard.untried -= max(value.nbytes, _TRIAL_BYTES // _TRIAL)
            self._tried += ((value, snapshot(value, sys.maxsize)),)
            return self._tried[-1][1]
        if isinstance(value, np.ndarray):
            view = value.view()
            view.flags.writeable = False
        elif torch is not None and type(value) is torch.Tensor and value.layout == torch.strided:
            view = value.view(value.shape)
        else:
            return snapshot(value, sys.maxsize)
        self.lent.append(view)
        if torch is not None and self._mode is None:
            from ._torch_writes import RefuseWrites

            self._mode = RefuseWrites(self.lent, Refused).__enter__()
        return view


class Refills:
    """Watches the samples of one maker. While ``copies``, each must go through ``keep`` at once."""

    def __init__(self, redoes: bool) -> None:
        self.copies = True
        self.was_seen = False  # Whether two samples have shared an address.
        self._redoes = redoes
        self._trial: list[Any] | None = []
        self._up_to = _COPIED_BYTES if redoes else sys.maxsize
        self._excerpts: dict[int, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Refills, (self._redoes,)

    def keep(self, sample: Any) -> Any:
        trial = self._trial
        if trial is not None:
            trial.append(sample)
            if len(trial) >= _TRIAL:
                self._trial = None
                self.copies = self.was_seen = self.was_seen or shares_memory(trial)
        with contextlib.suppress(RecursionError):  # Collation says what is wrong with it.
            return snapshot(sample, self._up_to, self._compare)
        return sample

    def check(self, samples: list[Any], ats: Sequence[int], rows: Sequence[int]) -> None:
        """After some rows were made one by one: ``samples[i]`` of ``rows[ats[i]]``."""
        self._excerpts = {}
        if not self.copies:
            self.admits(samples, ats, rows)

    def admits(self, samples: list[Any], ats: Sequence[int], rows: Sequence[int]) -> bool:
        """Whether samples that were not copied are apart. Those of one row need not be."""
        if not shares_memory(samples):
            return True
        if not shares_memory(list({rows[at]: one for at, one in zip(ats, samples)}.values())):
            return True
        self.copies = self.was_seen = True
        if self._redoes:
            raise Again
        return False

    def _compare(self, value: Any) -> Any:
        array = _array(value)
        if array is None or array.dtype.hasobject:
            return value
        whole = self._trial is not None and array.nbytes <= _TRIAL_BYTES // _TRIAL
        step = array.size // _COMPARED | 1
        excerpt = zlib.crc32(array.tobytes() if whole else array.flat[::step].tobytes())
        where = hash((array.ctypes.data, array.shape, array.strides, whole))
        if self._excerpts.setdefault(where, excerpt) != excerpt:
            self._up_to, self.copies, self.was_seen = sys.maxsize, True, True
            raise Again
        return value


def _array(value: Any) -> Array | None:
    with contextlib.suppress(BackendError):
        return np.asarray(value) if isinstance(value, np.ndarray) else as_numpy(value, "")
    return None


def _bytes(value: Any) -> bytes:
    array = _array(value)
    return b"" if array is None else array.tobytes()
