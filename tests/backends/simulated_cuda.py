"""A CUDA device on the host, in place of the calls that torch would pass to the driver.

It does queued work as late as CUDA's rules allow: only when something waits for it. A copy from
registered memory holds an address and no reference, as a real one does. Until a copy is done, its
result holds noise. What a real device would get wrong, or only now and then, is put in ``faults``.
"""

import collections
import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import torch

from batchkit._memory import _shared
from batchkit.backends import _cuda

NOISE = 0xA5


class Stream:
    def __init__(self, cuda):
        self.cuda, self.work, self.done = cuda, collections.deque(), 0

    def run(self, until):
        with self.cuda.lock:
            while self.done < until:
                self.done += 1
                self.work.popleft()()

    def record_event(self, event=None):
        with self.cuda.lock:
            event = event or Event()
            event.stream, event.place = self, self.done + len(self.work)
            return event

    def wait_event(self, event):
        self.work.append(lambda: event.stream.run(event.place))


class Event:
    def __init__(self, blocking=False):
        self.stream = self.place = None

    def query(self):
        self.stream.cuda._needs_its_device()
        if self.stream.cuda.keeps_up:
            self.synchronize()
        return self.stream.done >= self.place

    def synchronize(self):
        self.stream.cuda._needs_its_device()
        self.stream.run(self.place)


class _Current(threading.local):
    device = 0
    stream = None
    error = False  # That of a failed call, which the next kernel's launch reports.


class SimulatedCuda:
    name = "cuda:1"  # No thread starts with this one as its current device.

    def __init__(self, monkeypatch):
        self.lock, self.current, self.default = threading.RLock(), _Current(), Stream(self)
        self.keeps_up = self.refuses = False
        self.full_at = None
        self.faults = []
        self.registered, self.registrations, self.most_registered = {}, 0, 0
        self.copies = []  # The source's kind, the bytes, the stream and the thread of each.
        self._pinned, self._homes, self._reading = {}, {}, {}
        self._real = SimpleNamespace(
            to=torch.Tensor.to, empty=torch.empty, ones=torch.ones, libc=_shared._libc()
        )
        runtime = SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self._unregister
        )
        for name, value in {
            "device_count": lambda: 2,
            "Stream": lambda device=None: Stream(self),
            "Event": Event,
            "current_stream": lambda device=None: self.stream,
            "stream": self._on_stream,
            "device": lambda device: self._setting("device", getattr(device, "index", device)),
            "cudart": lambda: runtime,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(torch, "ones", self._ones)
        monkeypatch.setattr(torch, "split_with_sizes_copy", self._split)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **more: self._to(*args, **more))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: self._record(*args))
        libc = SimpleNamespace(mmap=self._real.libc.mmap, munmap=self._munmap)
        monkeypatch.setattr(_shared, "_libc", lambda: libc)
        self._side = Stream(self)
        monkeypatch.setattr(_cuda, "_side_stream", lambda device, process: self._side)

    @property
    def stream(self):
        return self.current.stream or self.default

    def read(self, tensor, then=int):
        """Queue a kernel that reads the tensor. The result waits for it, and gives what it saw."""
        self._launch()
        if tensor.numel() and self.stream not in self._homes[_storage(tensor)]:
            self.faults.append("a tensor was used on a stream that its allocator was not told of")
        seen = []
        self.stream.work.append(lambda: (seen.append(tensor.clone()), then()))
        event = self.stream.record_event()
        return lambda: (event.stream.run(event.place), seen[0])[1]

    def _on_stream(self, stream):
        if stream is self._side:  # Leaving it selects the device that was current before.
            self._needs_its_device()
        return self._setting("stream", stream)

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self.current, name)
        setattr(self.current, name, value)
        try:
            yield
        finally:
            setattr(self.current, name, before)

    def _launch(self):
        if self.current.error:
            self.current.error = False
            raise RuntimeError("CUDA error: invalid argument")

    def _ones(self, *shape, device=None, **more):
        if _is_cuda(device):
            self._launch()
        return self._real.ones(*shape, **more)

    def _empty(self, *shape, pin_memory=False, **more):
        tensor = self._real.empty(*shape, **more)
        if pin_memory:
            self._needs_its_device()  # torch's allocator asks after its events.
            _bytes(tensor)[:] = NOISE
            self._pinned[_storage(tensor)] = tensor  # So that no other tensor gets its address.
        return tensor

    def _on_device(self, shape, dtype):
        tensor = self._real.empty(shape, dtype=dtype)
        _bytes(tensor)[:] = NOISE
        self._homes[_storage(tensor)] = {self.stream}
        return tensor

    def _record(self, tensor, stream):
        self._homes[_storage(tensor)].add(stream)

    def _split(self, tensor, sizes):
        parts = [self._on_device(size, tensor.dtype) for size in sizes]
        pairs = [(_bytes(part), piece) for part, piece in zip(parts, tensor.split(sizes))]
        self.stream.work.append(lambda: [np.copyto(part, _bytes(piece)) for part, piece in pairs])
        return parts

    def _to(self, tensor, *args, non_blocking=False, **more):
        if not (args and _is_cuda(args[0])):
            return self._real.to(tensor, *args, non_blocking=non_blocking, **more)
        if len(self.copies) + 1 == self.full_at:
            raise torch.OutOfMemoryError("the device is full")
        assert tensor.is_contiguous()
        start, size = tensor.data_ptr(), tensor.nbytes
        then, there = _bytes(tensor).tobytes(), self._on_device(tensor.shape, tensor.dtype)
        kind, slot = "pinned" if _storage(tensor) in self._pinned else "pageable", None
        with self.lock:
            for first, length in self.registered.copy().items():
                if start < first + length and first < start + size:
                    kind, slot = "slot", first
                    if start < first or first + length < start + size:
                        self.faults.append("a copy's source was registered only in part")
            self.copies.append((kind, size, self.stream, threading.current_thread()))
            self._reading[key := len(self.copies)] = slot

            def copy():
                is_there = self._reading.pop(key, "gone") != "gone"
                now = ctypes.string_at(start, size) if is_there and kind != "pageable" else then
                if now != then:
                    self.faults.append(f"{kind} memory was written before its copy had ended")
                _bytes(there)[:] = np.frombuffer(now, "u1")

            self.stream.work.append(copy)
        if not non_blocking:
            self.stream.run(self.stream.record_event().place)
        return there

    def _needs_its_device(self):
        if self.current.device != 1:
            self.faults.append("a context was made on another device")

    def _register(self, start, size, flags):
        self._needs_its_device()
        if self.refuses:
            self.current.error = True
            return 1
        if any(start < at + n and at < start + size for at, n in self.registered.copy().items()):
            self.faults.append("memory was registered twice")
        self.registered[start] = size
        self.registrations += 1
        self.most_registered = max(self.most_registered, sum(self.registered.values()))
        return 0

    def _unregister(self, start):
        self._needs_its_device()
        self._end(start, "unregistered")
        del self.registered[start]
        return 0

    def _munmap(self, start, size):
        if start in self.registered:
            self.faults.append("memory was unmapped while it was registered")
        self._end(start, "unmapped")
        self._real.libc.munmap(start, size)

    def _end(self, start, how):
        for key, slot in self._reading.copy().items():
            if slot == start:
                self.faults.append(f"memory was {how} while a copy was under way")
                del self._reading[key]


def _is_cuda(device):
    return isinstance(device, (str, torch.device)) and torch.device(device).type == "cuda"


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


def _bytes(tensor):
    if not tensor.numel():
        return np.empty(0, "u1")
    return tensor.detach().view(-1).view(torch.uint8).numpy()
