"""Batches onto a CUDA device, for torch. Nothing here starts CUDA before the first batch is sent.

A large batch costs bytes. Its large fields are read where they were written, in a slot that is
registered with CUDA, on a stream of their own and one batch ahead. The slot's lease is held until
the event after that copy has passed. What cannot be registered is first copied to pinned memory,
on a thread.

A small batch costs calls. It is sent when it is wanted, on the consumer's own stream, so that
nothing has to wait for it. Small fields travel in one piece, which is then split.

Every call is made with the batch's device as the current one. A thread's current device is at first
number 0, and leaving a stream or asking after an event would make a context there for every rank.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from batchkit._core._dtypes import DType, is_ml_dtype, native
from batchkit._core._errors import log
from batchkit._core._subclasses import subclasses
from batchkit._core._tensors import Array, notice_frameworks
from batchkit._memory._arena import address, view
from batchkit._memory._pins import WORTH_PINNING, Pins

from ._batcher import COMMON_DTYPES, is_flat
from ._packed_rows import as_arguments
from ._stage import Stage, in_background
from ._torch_arrays import on_host, torch_dtype, unusable

_Held = collections.deque[tuple[Any, list[Array]]]
_Receive = Callable[[], list[Any]]

_WORTH_A_STREAM = 2 << 20  # The link takes these bytes in the time that the further calls take.
_MOST_HELD = 8  # Batches whose copy is queued. With more, the workers would run out of leases.
_MARK_EVERY = 32 << 20  # After so many bytes, an event shows how far the consumer has got.
_WORTH_A_SPLIT = 3  # Fewer fields take fewer calls if each travels alone.
_INHERITED: list[object] = []  # A forked child would abort if it destroyed its parent's events.
_BYTES, _DTYPE = operator.attrgetter("nbytes"), operator.attrgetter("dtype")
_BYTE, _HOST = np.dtype(np.uint8), torch.device("cpu")


def checked(device: Any) -> Any:
    """A CUDA device with its number, or a RuntimeError if there is no such device."""
    # device_count asks NVML where it can. is_available would start the driver, and spoil a fork.
    count = torch.cuda.device_count()
    number = device.index
    if number is None:
        # set_device starts CUDA, so until it has started the current device is the first.
        number = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if number >= count:
        raise RuntimeError(f"it sees {count} CUDA devices")
    return torch.device("cuda", number)


@functools.cache
def _side_stream(device: Any, process: int) -> Any:
    """One for all loaders, since torch keeps the memory of each stream apart."""
    try:
        return torch.cuda.Stream(device)
    except (AssertionError, RuntimeError) as error:
        raise unusable(device, error) from error


class _Batcher(Protocol):
    device: Any

    def _fields(self, tree: Any) -> list[Array]: ...

    def _placed(self, tree: Any, sent: Iterator[Any] | None) -> Any: ...


class CudaStage(Stage):
    """Without ``pins`` it is for one batch that is wanted at once, and holds on to nothing."""

    def __init__(self, batcher: _Batcher, *, pins: bool) -> None:
        self.pins = pins
        self._batcher, self._device = batcher, batcher.device
        self._stream: Any = None
        self._held: _Held = collections.deque()  # Events, with the arrays that are read till then.
        self._marks: collections.deque[Any] = collections.deque()
        self._unmarked = 0
        if pins:
            self._pins = Pins(
                functools.partial(_register, self._device),
                functools.partial(_unregister, self._device),
            )
            # Not __del__: in a cycle, the collector would end the leases before it called that.
            ending = self._held, self._marks, self._pins, self._device, os.getpid()
            weakref.finalize(self, _settle, *ending).atexit = False

    def send(self, tree: Any) -> Callable[[], Any]:
        if self._stream is None:
            self._stream = _side_stream(self._device, os.getpid())
        notice_frameworks()
        if type(tree) is dict and "use_cache" in tree:
            tree = as_arguments(tree)
        flat, number = not subclasses and is_flat(tree), self._device.index
        if flat:
            arrays = tree if type(tree) is tuple else list(tree.values())
        else:
            arrays = self._batcher._fields(tree)
        with torch.cuda.device(number):
            self._let_go()
            arrive = self._send_arrays(arrays)

        def receive() -> Any:
            with torch.cuda.device(number):
                tensors = arrive()
                if not flat:
                    return self._batcher._placed(tree, iter(tensors))
            return tuple(tensors) if type(tree) is tuple else dict(zip(tree, tensors))

        return receive

    def _let_go(self) -> None:
        held = self._held
        while held and (len(held) > _MOST_HELD or held[0][0].query()):
            if len(held) > _MOST_HELD:
                held[0][0].synchronize()
            held.popleft()

    def _send_arrays(self, arrays: Sequence[Array]) -> _Receive:
        self.depth = 0
        sizes = list(map(_BYTES, arrays))
        if max(sizes, default=0) < WORTH_PINNING:
            return lambda: self._small(arrays)
        is_large = [size >= WORTH_PINNING for size in sizes]
        large, small = _parted(arrays, is_large)
        arrive = self._send_large(large)
        return (lambda: _merged(is_large, arrive(), self._small(small))) if small else arrive

    def _send_large(self, arrays: list[Array]) -> _Receive:
        device, size = self._device, sum(map(_BYTES, arrays))
        in_place = all(map(self._reads_in_place, arrays))
        if size < _WORTH_A_STREAM:
            if not in_place:
                return lambda: [_pinned(array).to(device, non_blocking=True) for array in arrays]
            return lambda: self._read(arrays, torch.cuda.current_stream(device))
        while len(self._marks) > 1:  # Or a slow device would hold every batch that the host has.
            self._marks.popleft().synchronize()
        self.depth, self._unmarked, stream = 1, self._unmarked + size, self._stream
        copied: Callable[[], tuple[list[Any], Any]]
        if in_place:
            # The batch may be wanted in another mode than that of this moment.
            with torch.inference_mode(False), torch.cuda.stream(stream):
                sent = self._read(arrays, stream), self._held[-1][0]
            copied = lambda: sent  # noqa: E731
        else:
            copied = functools.partial(_staged, arrays, device, stream)
            copied = in_background(copied) if self.pins else copied

        def arrive() -> list[Any]:
            (tensors, event), consumer = copied(), torch.cuda.current_stream(device)
            if self._unmarked >= _MARK_EVERY:
                # The default event spins while it waits.
                self._marks.append(consumer.record_event(torch.cuda.Event(blocking=True)))
                self._unmarked = 0
            # Waiting for the whole stream would also wait for the batch after this one.
            consumer.wait_event(event)
            for tensor in tensors:
                # Or its memory could go to a later copy while the consumer's kernels still read it.
                tensor.record_stream(consumer)
            return tensors

        return arrive

    def _small(self, arrays: Sequence[Array]) -> list[Any]:
        """Those of a wide batch lie side by side in their slot, and are read as one piece."""
        if sum(map(_BYTES, arrays)) < WORTH_PINNING or not self._reads_in_place(arrays[0]):
            return _by_pinned_memory(arrays, self._device)
        lease: Any = arrays[0].base
        is_inside = [array.base is lease and _is_plain(array) for array in arrays]
        if not all(is_inside):
            inside, others = map(self._small, _parted(arrays, is_inside))
            return _merged(is_inside, inside, others)
        unit = _unit(arrays)
        cuts = _cuts(tuple(map(address, arrays)), tuple(map(_BYTES, arrays)), unit.itemsize)
        if cuts is None:
            return _by_pinned_memory(arrays, self._device)
        start, lengths, order = cuts
        piece = view((sum(lengths),), unit, lease, start - address(lease))
        (there,) = self._read([piece], torch.cuda.current_stream(self._device))
        parts = _split(there, lengths)
        return _shaped([parts[at] for at in order], arrays, unit)

    def _reads_in_place(self, array: Array) -> bool:
        return self.pins and _is_plain(array) and self._pins.cover(array)

    def _read(self, arrays: list[Array], stream: Any) -> list[Any]:
        """Copy arrays from registered memory on ``stream``, which is the current one."""
        try:
            return [_on_host(array).to(self._device, non_blocking=True) for array in arrays]
        finally:
            self._held.append((stream.record_event(), arrays))


def _register(device: Any, start: int, size: int) -> bool:
    with torch.cuda.device(device):
        code = int(_runtime().cudaHostRegister(start, size, 0))
        if code:
            log.info("CUDA does not register shared memory (error %d), so batches are copied", code)
            _take_error(device)
    return not code


def _unregister(device: Any, start: int) -> None:
    with torch.cuda.device(device):
        if int(_runtime().cudaHostUnregister(start)):
            _take_error(device)


def _runtime() -> Any:
    cuda: Any = torch.cuda
    return cuda.cudart()


def _take_error(device: Any) -> None:
    """CUDA keeps an error until torch asks after a kernel, which would else be the user's."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


def _settle(held: _Held, marks: object, pins: Pins, device: Any, process: int) -> None:
    if process != os.getpid():
        _INHERITED.append((held, marks))
        return
    # A device that has failed reads no more. The stack goes on after Ctrl-C, which Python ignores
    # in a finalizer, and so the slots would be written again while they are still read.
    with contextlib.suppress(RuntimeError), contextlib.ExitStack() as stack:
        stack.callback(pins.release)
        if held:  # Else CUDA may not have started.
            stack.enter_context(torch.cuda.device(device))
        for event, _ in held:
            stack.callback(event.synchronize)


def _staged(arrays: list[Array], device: Any, stream: Any) -> tuple[list[Any], Any]:
    with torch.cuda.device(device), torch.cuda.stream(stream):
        tensors = [_pinned(array).to(device, non_blocking=True) for array in arrays]
        return tensors, stream.record_event()


def _by_pinned_memory(arrays: Sequence[Array], device: Any) -> list[Any]:
    if len(arrays) < _WORTH_A_SPLIT:
        return [_pinned(array).to(device, non_blocking=True) for array in arrays]
    sizes, unit = list(map(_BYTES, arrays)), _unit(arrays)
    host, memory = _pinned_empty((sum(sizes) // unit.itemsize,), unit)
    if unit is _BYTE:
        for array, offset in zip(arrays, itertools.accumulate(sizes, initial=0)):
            view(array.shape, native(array.dtype), memory, offset)[...] = array
    else:
        np.concatenate(arrays, axis=None, out=memory)
    lengths = [size // unit.itemsize for size in sizes]
    return _shaped(_split(host.to(device, non_blocking=True), lengths), arrays, unit)


@functools.lru_cache(256)  # The slots go round, and so do the addresses.
def _cuts(
    starts: tuple[int, ...], sizes: tuple[int, ...], width: int
) -> tuple[int, list[int], list[int]] | None:
    """Where the piece begins, its parts' lengths and each field's part, if one piece will do."""
    bounds = sorted(starts)
    places = {start: at for at, start in enumerate(bounds)}
    bounds.append(bounds[-1] + sizes[starts.index(bounds[-1])])
    room = [end - start for start, end in itertools.pairwise(bounds)]
    order = [places[start] for start in starts]
    if len(places) < len(starts) or any(room[at] < size for at, size in zip(order, sizes)):
        return None
    if sum(room) > 2 * sum(sizes) or any(size % width for size in room):
        return None
    return bounds[0], [size // width for size in room], order


def _unit(arrays: Sequence[Array]) -> DType:
    """The dtype in which arrays travel together. Their own saves a call for each."""
    dtypes = set(map(_DTYPE, arrays))
    return native(dtypes.pop()) if len(dtypes) == 1 else _BYTE


def _split(there: Any, lengths: list[int]) -> Any:
    # As views, labels that the user keeps would hold the other fields on the device, a change to
    # one field would upset autograd about the others, and torch.save would refuse them.
    return torch.split_with_sizes_copy(there, lengths)


def _shaped(parts: Sequence[Any], arrays: Sequence[Array], unit: DType) -> list[Any]:
    """Flat tensors, which begin with the arrays' bytes, as the arrays' twins."""
    tensors = []
    for part, array in zip(parts, arrays):
        # `resize_` only relabels what is large enough. A view would refuse `detach_`, and one that
        # is made under `no_grad` some changes in place.
        if unit is _BYTE:
            if part.numel() != array.nbytes:
                part.resize_(array.nbytes)
            part = part.view(torch_dtype(array.dtype))
        if array.ndim != 1 or part.numel() != array.size:
            part.resize_(array.shape)
        tensors.append(part)
    return tensors


def _pinned_empty(shape: Sequence[int], dtype: DType) -> tuple[Any, Array]:
    """A tensor and its array. torch does not hand it out again before the copies from it end."""
    host = torch.empty(shape, dtype=torch_dtype(dtype), device=_HOST, pin_memory=True)
    if dtype.num in COMMON_DTYPES or not is_ml_dtype(dtype):
        return host, host.numpy()
    return host, host.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def _pinned(array: Array) -> Any:
    host, memory = _pinned_empty(array.shape, array.dtype)
    memory[...] = array  # numpy copies on this thread alone, where torch would take every core.
    return host


def _on_host(array: Array) -> Any:
    return torch.from_numpy(array) if array.dtype.num in COMMON_DTYPES else on_host(array)


def _is_plain(array: Array) -> bool:
    """Whether its bytes, as they lie, are those of its tensor."""
    return array.flags.carray and array.dtype.isnative and array.size > 0


def _parted(arrays: Sequence[Array], firsts: list[bool]) -> tuple[list[Array], list[Array]]:
    others = itertools.compress(arrays, map(operator.not_, firsts))
    return list(itertools.compress(arrays, firsts)), list(others)


def _merged(firsts: list[bool], first: list[Any], second: list[Any]) -> list[Any]:
    """The opposite of ``_parted``."""
    parts = iter(second), iter(first)
    return [next(parts[is_first]) for is_first in firsts]
