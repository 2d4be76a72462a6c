"""The loader's end of one worker process: its tasks, and its slots."""

from __future__ import annotations

import collections
import os
from typing import Any

import numpy as np

from batchkit._core._errors import BatchkitError, WorkerError
from batchkit._memory._lease import Leases
from batchkit._memory._shared import map_shared

from ._channel import Channel
from ._messages import Messages
from ._task import Result, Task
from ._worker import ORDER, REPLY

# Each costs the worker a descriptor. Further tasks get their arrays inside the message.
_MAX_SLOTS = 64


class Ticket:
    __slots__ = ("cancelled", "crashes", "data", "reply", "slot", "task", "worker")

    worker: Link
    slot: _Slot | None

    def __init__(self, task: Task, data: bytes) -> None:
        self.task = task
        self.data = data
        self.reply: bytes | BatchkitError | None = None
        self.crashes = 0
        self.cancelled = False

    def collect(self, messages: Messages, leases: Leases) -> Result:
        """The result, whose arrays lease the slot, or are copies if the user keeps many."""
        reply = self.reply
        if not isinstance(reply, bytes):
            raise reply or AssertionError("there is no reply yet")
        slot, self.slot = self.slot, None
        (used,) = REPLY.unpack_from(reply)
        body = reply[REPLY.size :]
        if slot is None:
            return messages.read_result(self.task, body)
        if used and not leases.exhausted():
            return messages.read_result(self.task, body, leases.lend(slot.memory[:used], slot.free))
        try:
            base = np.frombuffer(slot.memory[:used], np.uint8) if used else None
            return messages.read_result(self.task, body, base, copy=True)
        finally:
            slot.free(False)

    def cancel(self) -> None:
        self.cancelled = True
        if isinstance(self.reply, bytes):
            slot, self.slot = self.slot, None
            if slot is not None:
                slot.free(False)


class _Slot:
    __slots__ = ("_idle", "memory", "number", "renew")

    def __init__(self, number: int, idle: list[_Slot]) -> None:
        self.number = number
        self.memory: Any = None
        self.renew = False
        self._idle: list[_Slot] | None = idle

    def free(self, renew: bool) -> None:
        self.renew = renew
        if self._idle is not None:
            self._idle.append(self)

    def retire(self) -> None:
        self._idle = None  # Now the memory goes with the last ticket or array that needs it.


class Link:
    def __init__(self, key: int, channel: Channel) -> None:
        self.key = key
        self.channel = channel
        self.pid: int | None = None
        self.ready = False
        self.queue: collections.deque[Ticket] = collections.deque()  # Given and not answered.
        self._slots: list[_Slot] = []
        self._idle: list[_Slot] = []

    def load(self) -> int:
        return len(self.queue)

    def give(self, ticket: Ticket, together: int) -> None:
        slot = None
        if self._idle:
            slot = self._idle.pop()  # The last one used is the likeliest to be in cache.
        elif len(self._slots) < _MAX_SLOTS:
            slot = _Slot(len(self._slots), self._idle)
            self._slots.append(slot)
        ticket.worker, ticket.slot = self, slot
        self.queue.append(ticket)
        channel = self.channel
        channel.post(
            (ORDER.pack(slot.number, slot.renew) if slot else ORDER.pack(-1, 0)) + ticket.data
        )
        if len(channel.outbox) >= together:
            channel.flush()

    def read(self) -> bool:
        """Take in the replies that have come. False if there was nothing to read."""
        messages = None if self.channel.ended else self.channel.receive()
        if messages is None:
            return False
        for data, descriptor in messages:
            if not self.ready:
                if data:
                    raise WorkerError(f"a worker could not start:\n{data.decode()}")
                self.ready = True
                continue
            ticket = self.queue.popleft()
            if descriptor is not None:
                try:
                    assert ticket.slot is not None
                    mapped = map_shared(descriptor, os.fstat(descriptor).st_size)
                    ticket.slot.memory = memoryview(mapped).cast("B")
                finally:
                    os.close(descriptor)
            ticket.reply = data
            if ticket.cancelled:
                ticket.cancel()
        return True

    def close(self) -> collections.deque[Ticket]:
        """Hang up, and give back the tasks that were not answered."""
        self.channel.close()
        for slot in self._slots:
            slot.retire()
        self._slots, self._idle = [], []
        unanswered, self.queue = self.queue, collections.deque()
        return unanswered
