"""The life of a worker process."""

from __future__ import annotations

import os
import struct
import sys
import traceback
from collections.abc import Callable

from batchkit._memory._shared import Slot
from batchkit.serde._classes import Classes

from ._channel import Channel
from ._messages import Messages
from ._shipping import Kit

# Before a task: the slot to use or -1, and whether that slot's memory must be replaced first.
ORDER = struct.Struct("=i?")
# Before a result: how much of the slot it takes. A slot that has grown comes with its descriptor.
REPLY = struct.Struct("=q")
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)


def hold_to_one_thread() -> None:
    # The variables are for libraries that are loaded later.
    os.environ.update(ONE_THREAD)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # Or its first op in a forked child hangs.
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)


def serve(channel: Channel, number: int, get_kit: Callable[[], Kit]) -> None:
    """Answer tasks in order until the loader hangs up.

    The first message is empty once the worker is ready, or else says why it will never be.
    """
    try:
        kit = get_kit()
        if kit.init is not None:
            kit.init(number)
    except Exception:
        channel.send(traceback.format_exc().encode(errors="replace"))
        return
    channel.send(b"")
    messages = Messages(Classes(in_worker=True, copies=kit.copies), allow_pickle=kit.allow_pickle)
    slots: dict[int, Slot] = {}
    while (orders := channel.receive()) is not None:
        for order, _ in orders:
            slot_number, renew = ORDER.unpack_from(order)
            task = order[ORDER.size :]
            if slot_number < 0:
                channel.send(REPLY.pack(0) + messages.answer(kit.pipeline, task, None))
                continue
            if renew and slot_number in slots:
                slots.pop(slot_number).close()
            slot = slots.get(slot_number) or slots.setdefault(slot_number, Slot())
            size = slot.size
            slot.clear()
            answer = messages.answer(kit.pipeline, task, slot)
            grown = os.dup(slot.descriptor) if slot.size != size else None
            channel.send(REPLY.pack(slot.used) + answer, grown)
