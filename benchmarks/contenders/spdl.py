from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

from .. import by_hand
from ..race import Contender
from ..workloads import Sample

WORKERS = 2

# Forked workers inherit this, which spares them a pickled copy of the dataset.
_batches: by_hand.Batches


def load_on_threads(
    dataset: Sequence[Sample], batch_size: int, threads: int, buffer: int
) -> Generator[Any, None, None]:
    _share(dataset, batch_size)
    yield from _pipeline(threads, buffer)


def load_in_processes(
    dataset: Sequence[Sample], batch_size: int, transport: str, buffer: int
) -> Generator[Any, None, None]:
    from spdl.pipeline import SharedMemoryRingBuffer, SharedMemorySegmentPool, iterate_in_subprocess

    _share(dataset, batch_size)
    if transport == "process pool":
        with ProcessPoolExecutor(WORKERS, get_context("fork")) as pool:
            # Forks the workers before the pipeline has started its threads.
            pool.submit(int).result()
            yield from _pipeline(WORKERS * buffer, buffer, pool)
        return

    # Padded batches vary in size, and pages of an arena that are never written cost nothing.
    room = 2 * sum(array.nbytes for array in _fetch(0).values())
    arena = {
        "queue": lambda: None,
        "segment pool": lambda: SharedMemorySegmentPool(room, buffer + 3),
        "ring buffer": lambda: SharedMemoryRingBuffer(room * (buffer + 2) // 2),
    }[transport]
    workers = [
        iterate_in_subprocess(
            partial(_every_other, first), buffer_size=buffer, mp_context="fork", arena=arena()
        )
        for first in range(WORKERS)
    ]
    yield from map(next, by_hand.epochs([iter(worker) for worker in workers]))


def _share(dataset: Sequence[Sample], batch_size: int) -> None:
    global _batches
    _batches = by_hand.Batches(dataset, batch_size)


def _fetch(step: int) -> by_hand.Arrays:
    return _batches[step]


def _every_other(first: int) -> Iterator[by_hand.Arrays]:
    return map(_fetch, range(first, by_hand.ENDLESS, WORKERS))


def _pipeline(
    concurrency: int, buffer: int, pool: ProcessPoolExecutor | None = None
) -> Iterator[by_hand.Arrays]:
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(range(by_hand.ENDLESS))
        .pipe(_fetch, concurrency=concurrency, executor=pool, output_order="input")
        .add_sink(buffer)
        .build(num_threads=concurrency, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline


def processes(transport: str, buffer: int) -> Contender:
    settings = {"transport": transport, "buffer": buffer}
    ahead = (WORKERS + 1) * buffer
    return Contender("SPDL, 2 workers", load_in_processes, settings, ("spdl.pipeline",), ahead)


def threads(threads: int, buffer: int) -> Contender:
    settings = {"threads": threads, "buffer": buffer}
    ahead = threads + buffer + 2
    return Contender("SPDL, threads", load_on_threads, settings, ("spdl.pipeline",), ahead)
