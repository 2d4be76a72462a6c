from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from .. import by_hand
from ..race import Contender
from ..workloads import Sample


def load(
    dataset: Sequence[Sample],
    batch_size: int,
    collate: str,
    buffer: int = 0,
    threads: int = 0,
    workers: int = 0,
    shared_memory: bool = True,
) -> Generator[Any, None, None]:
    import grain
    from absl import flags

    # Grain's workers read absl flags, which only absl's own main function would have parsed.
    flags.FLAGS.mark_as_parsed()
    reading = grain.ReadOptions(threads, buffer if threads else 0)
    if collate == "whole batches":
        source = grain.MapDataset.source(by_hand.Batches(dataset, batch_size))
        stream = source.to_iter_dataset(reading)
    else:
        rows = grain.MapDataset.source(dataset).shuffle(seed=0).repeat()
        batch_fn = by_hand.collate_for(dataset) if collate == "numpy" else None
        if workers:
            # Only as the last step does Grain's own batching write straight to shared memory.
            stream = rows.to_iter_dataset(reading).batch(batch_size, batch_fn=batch_fn)
        else:
            stream = rows.batch(batch_size, batch_fn=batch_fn).to_iter_dataset(reading)
    if not shared_memory:
        options = grain.experimental.DatasetOptions(min_shm_size=2**40)
        stream = grain.experimental.WithOptionsIterDataset(stream, options)
    if workers:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(workers, buffer))
    with closing(iter(stream)) as batches:
        yield from batches


def processes(collate: str, buffer: int, shared_memory: bool) -> Contender:
    settings = {"collate": collate, "workers": 2, "buffer": buffer, "shared_memory": shared_memory}
    # Each worker has a buffer of this size on both sides of its pipe.
    return Contender("Grain, 2 workers", load, settings, ("grain",), 4 * buffer)


def threads(collate: str, threads: int, buffer: int) -> Contender:
    settings = {"collate": collate, "threads": threads, "buffer": buffer}
    return Contender("Grain, threads", load, settings, ("grain",), buffer)
