"""The life of a worker process."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import os
import struct
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from batchkit._core import _pulse
from batchkit._core._torch_worker import as_torch_worker
from batchkit._memory._shared import Slot
from batchkit._random._global import seed_globals
from batchkit._random._rng import derive_key
from batchkit.serde._classes import Classes

from ._channel import Channel
from ._messages import Messages
from ._overlay import check_what_was_left
from ._shipping import Kit

# Before a task: the slot to use or -1, and whether that slot's memory must be replaced first.
# An order without a task only gives up the slot's memory, or tells a worker to go on.
ORDER = struct.Struct("=i?")
NEW_KIT = -2  # In place of a slot: the order comes with the file of a new kit.
# Before a result: how much of the slot it takes. A slot that has grown comes with its descriptor.
REPLY = struct.Struct("=q")
# In place of a size, a reply may start with one of these.
BEAT = -1  # The task is making progress.
HOLDING = -2  # The worker has used up its budget of bytes, and waits for the next order.
LOADING = -3  # The worker takes a new kit, and then says again whether it is ready.
# Gives the kit in a file, or with None the one that the template has.
Load = Callable[[int | None], Kit]
IDLE_SECONDS = 0.25
_BEAT_SECONDS = 0.05
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)


def thread_pools() -> Any:
    """Finding them takes longer than a fork, so it is done again only after an import."""
    import threadpoolctl

    return _found_once(threadpoolctl.ThreadpoolController, len(sys.modules))


@functools.lru_cache(1)
def _found_once(find: Callable[[], object], modules: int) -> object:
    return find()


def hold_to_one_thread() -> None:
    # The variables are for libraries that are loaded later.
    os.environ.update(ONE_THREAD)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # Or its first op in a forked child hangs.
    for pool in thread_pools().lib_controllers:
        if pool.num_threads != 1:  # OpenBLAS starts its threads when it is given any number.
            pool.set_num_threads(1)


def keep_off_the_gpu(names: set[str]) -> None:
    """JAX and TensorFlow claim most of a GPU's memory at their first op. ``init`` may undo this.

    Hiding the devices from the whole process would also hide them from torch, which uses a GPU
    only when it is told to.
    """
    os.environ.update(JAX_PLATFORMS="cpu", TF_FORCE_GPU_ALLOW_GROWTH="true")
    if config := getattr(sys.modules.get("jax"), "config", None):
        config.update("jax_platforms", "cpu")  # JAX read the variable when it was imported.
    if "tensorflow" in names or "tensorflow" in sys.modules:
        # It refuses once it has run an op.
        with contextlib.suppress(ImportError, RuntimeError):
            importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")


def _initialise(kit: Kit, number: int, count: int) -> None:
    if kit.init is not None:
        key = derive_key(kit.pipeline.seed, "worker", number)
        dataset = kit.pipeline.source if kit.dataset is None else kit.dataset
        with as_torch_worker(number, count, key >> 65, dataset):
            seed_globals(key)
            kit.init(number)


def _send_beats(channel: Channel) -> None:
    last = 0.0

    def listener() -> None:
        nonlocal last
        if (now := time.monotonic()) > last + _BEAT_SECONDS and not channel.ended:
            last = now
            channel.send(REPLY.pack(BEAT))

    _pulse.listener = listener


def serve(channel: Channel, number: int, count: int, load: Load, idle: Callable[[], None]) -> None:
    """Answer tasks in order until the loader hangs up, and call ``idle`` while there are none.

    The first message is empty once the worker is ready, or else says why it will never be.
    """

    def get_ready(file: int | None) -> tuple[Kit, Messages]:
        _pulse.listener = None
        try:
            kit = load(file)
            _initialise(kit, number, count)
            check_what_was_left()
        except Exception:
            channel.send(traceback.format_exc().encode(errors="replace"))
            sys.exit()
        channel.send(b"")
        _send_beats(channel)
        classes = Classes(in_worker=True, copies=kit.copies)
        return kit, Messages(classes, allow_pickle=kit.allow_pickle)

    kit, messages = get_ready(None)
    channel.wake_after(IDLE_SECONDS)
    slots: dict[int, Slot] = {}
    orders: collections.deque[tuple[bytes, int | None]] = collections.deque()
    while not channel.ended:
        if (received := channel.receive()) is None:
            idle()
            continue
        orders += received
        received.clear()  # A task may be large, and must go as soon as it is done.
        made = answered = 0  # Since the last order: bytes of results, and tasks.
        while orders:
            # These tasks may have been given while results were still small.
            if answered > 1 and kit.budget is not None and made > kit.budget:
                channel.send(REPLY.pack(HOLDING))
                break
            order, file = orders.popleft()
            slot_number, renew = ORDER.unpack_from(order)
            if slot_number == NEW_KIT:
                channel.send(REPLY.pack(LOADING))
                del kit  # There may be no room for two.
                kit, messages = get_ready(file)
            if renew and slot_number in slots:
                slots.pop(slot_number).close()
            order = order[ORDER.size :]
            if not order:
                continue
            slot = grown = None
            size = used = 0
            if slot_number >= 0:
                slot = slots.get(slot_number) or slots.setdefault(slot_number, Slot())
                size = slot.size
                slot.clear()
            answer = messages.answer(kit.pipeline, order, slot)
            del order
            if slot is not None:
                used, grown = slot.used, os.dup(slot.descriptor) if slot.size != size else None
            channel.send(REPLY.pack(used) + answer, grown)
            made, answered = made + used + len(answer), answered + 1
