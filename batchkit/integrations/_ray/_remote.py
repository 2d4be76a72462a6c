"""What runs in an actor."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from batchkit._core._errors import WorkerError, require
from batchkit._workers._messages import Messages
from batchkit._workers._overlay import check_what_was_left
from batchkit._workers._shipping import unpack
from batchkit._workers._worker import ONE_THREAD
from batchkit.serde._classes import Classes


def load_ray() -> ModuleType:
    return require("ray", "bk.integrations.ray.Actors", WorkerError)


class Remote:
    def locate(self) -> tuple[str, int]:
        return load_ray().get_runtime_context().get_node_id(), os.getpid()

    def load(self, shipped: tuple[bytes, dict[str, str | None]], threads: int) -> None:
        from threadpoolctl import threadpool_limits

        packed, variables = shipped
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        # The variables are for libraries that are loaded later, by unpacking among others.
        os.environ.update(dict.fromkeys(ONE_THREAD, str(threads)))
        kit = unpack(packed)
        check_what_was_left()
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
        threadpool_limits(threads)
        self._pipeline = kit.pipeline
        self._messages = Messages(Classes(in_worker=True, copies=kit.copies), allow_pickle=False)

    def answer(self, task: bytes) -> bytes:
        return self._messages.answer(self._pipeline, task, None)
