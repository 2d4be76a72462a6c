"""The oldest versions of the optional libraries with which everything works."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator

from ._errors import BackendError

# The floors in pyproject.toml that are also checked at run time, by the name of the module.
FLOORS = {
    "accelerate": "1.1",
    "jax": "0.5.1",
    "keras": "3.7",
    "lightning": "2.5",
    "pyarrow": "17",
}


def too_old(module: str) -> str | None:
    """What to tell the user if the imported library is below its floor, and else None."""
    floor = FLOORS[module.removeprefix("pytorch_")]
    version = str(getattr(sys.modules.get(module), "__version__", ""))
    if not () < _numbers(version) < _numbers(floor):
        return None
    return (
        f"{module} {version} is too old: batchkit needs {floor} or later.\n"
        f"To upgrade it: pip install '{module}>={floor}'"
    )


def check_version(module: str, error: type[Exception] = BackendError) -> None:
    if problem := too_old(module):
        raise error(problem)


@contextlib.contextmanager
def failing_if_old(module: str, error: type[Exception]) -> Iterator[None]:
    """Raises ``error`` about the version where a library below its floor lacks what is used."""
    try:
        yield
    except (AttributeError, NotImplementedError, TypeError):
        check_version(module, error)
        raise


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
