"""Messages, each with perhaps a descriptor, over a Unix socket."""

from __future__ import annotations

import array
import collections
import contextlib
import errno
import os
import socket
import struct
import weakref

from batchkit._memory._shared import anonymous_file

_HEAD = struct.Struct("=QB")
_IN_FILE, _WITH_DESCRIPTOR = 1, 2
# A longer message travels in a file, so that its sender need not wait until it has been read.
_LONG = 1 << 15
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

Message = tuple[bytes, int | None]

_private: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_inherited() -> None:
    # A child that kept a copy would keep the other end from seeing that this process has gone.
    for channel in list(_private):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """One end. It never blocks unless ``blocking``; what cannot be sent yet waits in ``outbox``."""

    def __init__(self, descriptor: int, *, blocking: bool) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(blocking)
        self._socket.set_inheritable(False)
        self.descriptor = descriptor
        self.outbox: collections.deque[Message] = collections.deque()
        self.ended = False
        self._space = socket.CMSG_SPACE(4 * array.array("i").itemsize)
        self._buffer = memoryview(bytearray(1 << 16))
        self._partial = b""
        self._received: collections.deque[int] = collections.deque()
        _private.add(self)

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """A channel that does not block, and the descriptor of its other end."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach(), blocking=False), theirs.detach()

    def wake_after(self, seconds: float) -> None:
        """Let a ``receive`` that blocks give None after so long, at no further system call."""
        limit = struct.pack("@ll", int(seconds), int(seconds % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def post(self, data: bytes, descriptor: int | None = None) -> None:
        """Queue a message. The channel closes ``descriptor`` once it is sent."""
        flags = 0 if descriptor is None else _WITH_DESCRIPTOR
        if len(data) > _LONG:
            file = anonymous_file()
            with open(file, "wb", closefd=False) as sink:
                sink.write(data)
            # A descriptor is sent with a byte, and so arrives no later than the rest of the head.
            head = _HEAD.pack(len(data), flags | _IN_FILE)
            self.outbox += [(head[:1], file), (head[1:], descriptor)]
        else:
            self.outbox.append((_HEAD.pack(len(data), flags) + data, descriptor))

    def flush(self) -> None:
        outbox = self.outbox
        while outbox:
            data, descriptor = outbox.popleft()
            try:
                if descriptor is None:
                    while outbox and outbox[0][1] is None and len(data) < _LONG:
                        data += outbox.popleft()[0]
                    sent = self._socket.send(data, _NO_SIGNAL)
                else:
                    rights = [
                        (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
                    ]
                    sent = self._socket.sendmsg([data], rights, _NO_SIGNAL)
            except BlockingIOError:
                outbox.appendleft((data, descriptor))
                return
            except ConnectionError:
                sent = len(data)  # The other end has gone, which reading will show.
            if descriptor is not None:
                os.close(descriptor)
            if sent < len(data):
                outbox.appendleft((data[sent:], None))

    def send(self, data: bytes, descriptor: int | None = None) -> None:
        self.post(data, descriptor)
        self.flush()

    def receive(self) -> list[Message] | None:
        """The messages that one read completes, or None if there was nothing to read."""
        try:
            size, rights, flags, _ = self._socket.recvmsg_into([self._buffer], self._space)
        except BlockingIOError:
            return None
        except ConnectionError:
            size, rights, flags = 0, [], 0
        for _, _, packed in rights:
            for descriptor in array.array("i", packed):
                os.set_inheritable(descriptor, False)
                self._received.append(descriptor)
        if flags and flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "too many open files; raise the limit with ulimit -n")
        if not size:
            self.ended = True
            return None
        data = self._partial + self._buffer[:size]
        messages = []
        at = 0
        while len(data) - at >= _HEAD.size:
            length, flags = _HEAD.unpack_from(data, at)
            start = at + _HEAD.size
            if flags & _IN_FILE:
                with open(self._received.popleft(), "rb") as file:
                    file.seek(0)
                    body, at = file.read(length), start
            elif start + length <= len(data):
                body, at = data[start : start + length], start + length
            else:
                break
            messages.append((body, self._received.popleft() if flags & _WITH_DESCRIPTOR else None))
        self._partial = data[at:]
        return messages

    def hang_up(self) -> None:
        """Let the other end see this one's end, while this one can still see the other's."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def wait_for_end(self, seconds: float) -> None:
        """Drop what comes until the other end has closed, or has been silent for so long."""
        with contextlib.suppress(OSError):
            self._socket.settimeout(seconds)
            while self._socket.recv_into(self._buffer):
                pass

    def close(self) -> None:
        self.ended = True
        self._socket.close()
        for descriptor in (*self._received, *(descriptor for _, descriptor in self.outbox)):
            if descriptor is not None:
                os.close(descriptor)
        self._received.clear()
        self.outbox.clear()
