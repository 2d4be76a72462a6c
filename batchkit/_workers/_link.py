"""The loader's end of one worker process."""

from __future__ import annotations

import os

import msgpack

from batchkit._core._errors import WorkerError
from batchkit._memory._slots import Slots

from ._channel import Channel
from ._engine import Ticket
from ._supervisor import Worker
from ._worker import HOLDING, LOADING, NEW_KIT, ORDER, REPLY


class Link(Worker):
    """Asks the template for a process, which both of them know by ``key``.

    ``note`` is added if it cannot start.
    """

    def __init__(self, template: Channel, key: int, number: int, count: int, note: str) -> None:
        super().__init__()
        self.key = key
        self.channel, theirs = Channel.pair()
        self._template = template
        self._note = note
        self._slots = Slots()
        self._holding = False
        template.send(msgpack.packb(["start", key, number, count]), theirs)

    def give(self, ticket: Ticket, now: bool) -> None:
        ticket.worker = self
        slot = ticket.slot = self._slots.take()
        self.queue.append(ticket)
        channel = self.channel
        channel.post(
            (ORDER.pack(slot.number, slot.renew) if slot else ORDER.pack(-1, 0)) + ticket.data
        )
        ticket.data = b""  # It may be large, and can be made again if this worker is lost.
        if now:
            channel.flush()

    def read(self) -> bool:
        """Take in the replies that have come. False if there was nothing to read."""
        messages = None if self.channel.ended else self.channel.receive()
        if messages is None:
            return False
        for data, descriptor in messages:
            if not self.ready:
                if data:
                    raise WorkerError(f"a worker could not start:\n{data.decode()}{self._note}")
                self.ready = True
                continue
            (used,) = REPLY.unpack_from(data)
            if used < 0:
                self.beats += 1
                self._holding |= used == HOLDING
                self.ready = used != LOADING
                continue
            ticket = self.queue[0]
            if descriptor is not None:
                assert ticket.slot is not None
                ticket.slot.attach(descriptor)
            ticket.size += len(data) + used
            ticket.reply = data
            self.queue.popleft()
            if ticket.cancelled:
                ticket.cancel()
        return True

    def send_kit(self, descriptor: int) -> None:
        """The tasks that follow are to run with the kit in that file."""
        self.channel.send(ORDER.pack(NEW_KIT, False), os.dup(descriptor))

    def urge(self) -> None:
        if self._holding:
            self._holding = False
            self.channel.send(ORDER.pack(-1, False))

    def trim(self, largest: int) -> None:
        """Give back the memory of slots that are out of use, or far larger than is now needed."""
        numbers = self._slots.trim(largest)
        for number in numbers:
            self.channel.post(ORDER.pack(number, True))
        if numbers:
            self.channel.flush()

    def suspects(self) -> list[Ticket]:
        return [self.queue[0]] if self.ready and self.queue else []

    def stop(self) -> None:
        self.channel.close()
        self._slots.close()

    def kill(self) -> None:
        self.stop()
        if not self._template.ended:
            self._template.send(msgpack.packb(["kill", self.key]))
