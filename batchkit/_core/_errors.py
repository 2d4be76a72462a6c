"""The exceptions, the wording that their messages share, and the log."""

from __future__ import annotations

import errno
import importlib
import logging
import os
import traceback
from collections.abc import Iterable
from types import ModuleType

log = logging.getLogger("batchkit")


class BatchkitError(Exception):
    """Base of every error that batchkit raises about data, workers or backends."""


class BackendError(BatchkitError):
    """A backend is unknown or missing, or cannot hold a value."""


class CollateError(BatchkitError):
    """Samples do not fit together into a batch."""


class SerdeError(BatchkitError):
    """A value cannot be encoded, or bytes cannot be decoded."""


class SourceError(BatchkitError):
    """A source cannot give its rows."""


class Unavailable(SourceError):
    """A file cannot be had as it was: the network, the disk or a writer is at fault, not a row."""


class SampleError(BatchkitError):
    """User code failed.

    ``index`` is the source row, or None if the code was given a whole batch. ``traceback`` is the
    text of the original traceback, wherever the code ran.
    """

    def __init__(self, message: str, index: int | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.index = index
        self.traceback = traceback


class WorkerError(BatchkitError):
    """A worker crashed or timed out. ``rows`` were its task; ``signal`` ended it, if one did."""

    def __init__(self, message: str, rows: Iterable[int] = (), signal: int | None = None) -> None:
        super().__init__(message)
        self.rows = [int(row) for row in rows]
        self.signal = signal


class StateError(BatchkitError):
    """A saved state does not fit the loader, or a position cannot be reached."""


_SHORTAGES = ("EMFILE", "ENFILE", "ENOSPC", "EDQUOT", "ENOMEM", "EIO", "ESTALE", "ENETDOWN")
_MACHINE_CODES = [getattr(errno, name) for name in _SHORTAGES if hasattr(errno, name)]
MACHINE_ADVICE = (
    "The machine is at fault, not the data, so max_errors does not skip it. Check its memory, "
    "its disks (also that of TMPDIR) and its limit of open files (ulimit -n)."
)


def is_machine_fault(error: BaseException, earlier: BaseException | None = None) -> bool:
    """Whether memory, descriptors, a disk or the network failed, and the data may well be good.

    Call it where the error is caught, since it also looks at the state of the process.
    ``earlier`` is an error that the program was already handling, and so is no cause of this one.
    """
    seen = [earlier]
    cause: BaseException | None = error
    while cause is not None and not any(cause is known for known in seen):
        if isinstance(cause, (Unavailable, MemoryError)):
            return True
        if isinstance(cause, OSError) and cause.errno is not None:
            if cause.errno in _MACHINE_CODES:
                return True
        # Compiled libraries often pass on the system's words without its number.
        elif isinstance(cause, (OSError, RuntimeError)) and any(
            os.strerror(code) in str(cause) for code in _MACHINE_CODES
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    try:
        # Others, such as sqlite and OpenCV, do not say why they could not open a file.
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as failure:
        return failure.errno in _MACHINE_CODES
    return False


def user_failure(what: str, cause: BaseException, index: int | None = None) -> SampleError:
    """The error for user code that raised ``cause``; ``what`` says which code, on which rows."""
    summary = "".join(traceback.format_exception_only(cause)).strip()
    error = SampleError(f"{what}: {summary}", index, "".join(traceback.format_exception(cause)))
    error.__cause__ = cause
    return error


def name_field(path: str) -> str:
    return f"field {path!r}" if path else "the value"


def name_rows(rows: Iterable[int]) -> str:
    numbers = [str(row) for row in rows]
    if len(numbers) == 1:
        return f"row {numbers[0]}"
    more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
    return f"rows {', '.join(numbers[:16])}{more}"


def name_type(cls: type) -> str:
    if cls.__module__ == "builtins":
        return cls.__qualname__
    return f"{cls.__module__}.{cls.__qualname__}"


def require(
    module: str, purpose: str, error: type[BatchkitError] = BackendError, *, pip: str = ""
) -> ModuleType:
    """Import an optional library, or say what to install: ``pip``, if that is not its own name."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        package = module.partition(".")[0]
        raise error(
            f"{purpose} needs {package}, which cannot be imported ({cause}).\n"
            f"To install it: pip install {pip or package}"
        ) from cause
