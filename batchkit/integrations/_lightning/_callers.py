"""Which of Lightning's loops is calling, and whether it has the private names that are used."""

from __future__ import annotations

import functools
import operator
import sys
from types import FrameType
from typing import Any

from batchkit._core._errors import BackendError
from batchkit._core._versions import check_version

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_PASSED = ("batchkit.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
# A caller that had another name would simply not be found.
_METHODS = (
    "loops.fit_loop._FitLoop.setup_data",
    "loops.fit_loop._FitLoop.on_advance_start",
    "loops.training_epoch_loop._TrainingEpochLoop.on_run_start",
    "loops.fetchers._PrefetchDataFetcher.__iter__",
    "loops.fetchers._PrefetchDataFetcher.__next__",
    "loops.fetchers._DataLoaderIterDataFetcher",
)


def callers() -> dict[str, Any]:
    """The loops and fetchers that call with no user's code between, by module and method."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PASSED):
        if module.startswith(_LIGHTNING):
            package = next(name[:-1] for name in _LIGHTNING if module.startswith(name))
            check_version(package.partition(".")[0])
            _check_methods(package)
            if ".loops." in module and (caller := frame.f_locals.get("self")) is not None:
                found.setdefault(f"{module.rpartition('.')[2]}.{frame.f_code.co_name}", caller)
        frame = frame.f_back
    return found


@functools.cache
def _check_methods(package: str) -> None:
    for path in _METHODS:
        private(sys.modules[package], path)


def private(holder: Any, path: str) -> Any:
    """An attribute that Lightning does not promise."""
    try:
        return operator.attrgetter(path)(holder)
    except AttributeError as error:
        raise BackendError(
            f"this version of Lightning has no {path}, without which a loader's rows could be "
            "lost or counted twice.\nInstall Lightning 2.6, or upgrade batchkit."
        ) from error
