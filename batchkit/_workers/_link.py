"""The loader's end of one worker process."""

from __future__ import annotations

import msgpack

from batchkit._core._errors import WorkerError
from batchkit._memory._slots import Slots

from ._channel import Channel
from ._engine import Ticket
from ._supervisor import Worker
from ._worker import ORDER, REPLY


class Link(Worker):
    """Asks the template for a process, which both of them know by ``key``."""

    def __init__(self, template: Channel, key: int, number: int) -> None:
        super().__init__()
        self.key = key
        self.channel, theirs = Channel.pair()
        self._template = template
        self._slots = Slots()
        template.send(msgpack.packb(["start", key, number]), theirs)

    def give(self, ticket: Ticket, together: int) -> None:
        ticket.worker = self
        slot = ticket.slot = self._slots.take()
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
            ticket = self.queue[0]
            if descriptor is not None:
                assert ticket.slot is not None
                ticket.slot.attach(descriptor)
            ticket.size += len(data) + REPLY.unpack_from(data)[0]
            ticket.reply = data
            self.queue.popleft()
            if ticket.cancelled:
                ticket.cancel()
        return True

    def suspects(self) -> list[Ticket]:
        return [self.queue[0]] if self.ready and self.queue else []

    def stop(self) -> None:
        self.channel.close()
        self._slots.close()

    def kill(self) -> None:
        self.stop()
        if not self._template.ended:
            self._template.send(msgpack.packb(["kill", self.key]))
