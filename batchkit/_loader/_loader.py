"""``Loader``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchkit._collate._rules import Fields, rules_by_path
from batchkit._core._checks import whole_number
from batchkit._plan._shard import ShardChoice
from batchkit._workers._engine import Pool
from batchkit._workers._job import Job
from batchkit.backends._batcher import Batcher
from batchkit.backends._choice import in_context, resolve
from batchkit.sources._fingerprint import fingerprint
from batchkit.sources._interleave import Interleave, is_one_shot
from batchkit.sources._making import primed
from batchkit.sources._recognise import by_number
from batchkit.sources._source import rotates
from batchkit.transforms._chain import Transform, steps_of

from . import _lightning, _state
from ._batch_feed import BatchFeed
from ._block_feed import BlockFeed
from ._pass import Pass
from ._replay import replay
from ._runner import Runner
from ._settings import Settings
from ._stats import Stats


class Loader:
    """Batches from a source, for any framework.

    The stream is a function of ``seed``, the epoch and the shard alone: the workers and the backend
    never change it. Each pass that delivered a batch is followed by a new epoch.
    [The loader's page](loader.md) has its guarantees in full.

    Args:
        dataset: Columns, an object with ``__len__`` and ``__getitem__``, or any other iterable,
            which is read as a stream.
        batch_size: Rows in a batch, on each rank.
        shuffle: Permute all rows anew in each epoch. Not for streams.
        shuffle_window: Permute each run of this many samples.
        seed: Decides the order and all randomness. Global seeds do not.
        sampler: An iterable of row numbers.
        batch_sampler: An iterable of lists of row numbers, one for each batch, or a ``ByLength``.
        drop_last: Drop an incomplete last step.
        pad_last: Fill a short batch with copies of its last row, for which ``valid`` is False.
        batches_per_epoch: Cycle the source, and cut that endless stream into epochs this long.
        shard: This process's share: a ``Shard``, ``"auto"`` to ask the process group, or False
            for all rows.
        transform: A function of one sample, or ``bk.transforms`` joined with ``+``.
        fields: Maps a field's path to a rule, such as ``Pad()``, or to a function of its values.
        collate_fn: A function of the list of samples, in place of collation.
        index_field: Also give ``indices`` as a field of this name, or as a tuple's last item.
        max_errors: Skip and log up to this many bad samples in an epoch.
        backend: A name such as ``"torch"``, or a ``Batcher``. None takes the one in force.
        device: Where the backend puts the tensors.
        num_workers: How many workers; 0 works in this process, and ``"auto"`` measures and chooses.
        pool: The kind of worker: ``Processes()``, the default, ``Threads()`` or Ray's ``Actors()``.
        prefetch_factor: Tasks under way for each worker. None looks as far ahead as is needed.
        timeout: Seconds to wait for a worker's task. None and 0 set no limit.
    """

    # Lightning reads this from whatever has a `sampler`. Samplers get their epoch from the loader.
    batch_sampler = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        shuffle_window: int | None = None,
        seed: int = 0,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        batches_per_epoch: int | None = None,
        shard: ShardChoice = None,
        transform: Transform | None = None,
        fields: Fields | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        index_field: str | None = None,
        max_errors: int = 0,
        backend: str | Batcher | None = None,
        device: Any = None,
        num_workers: int | Literal["auto"] = 0,
        pool: Pool | None = None,
        prefetch_factor: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if collate_fn is not None and fields is not None:
            raise ValueError(
                "fields cannot be used with collate_fn, which replaces all collation.\n"
                "Leave one out; a rule in fields can be any function of the list of values."
            )
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function of the samples, not {collate_fn!r}.")
        source, steps = by_number(dataset), steps_of(transform)
        settings = Settings(
            is_stream=source is None,
            one_to_one=all(step._one_to_one for step in steps),
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_window=shuffle_window,
            seed=seed,
            sampler=sampler,
            batch_sampler=batch_sampler,
            drop_last=drop_last,
            pad_last=pad_last,
            batches_per_epoch=batches_per_epoch,
            shard=shard,
            index_field=index_field,
            max_errors=max_errors,
            num_workers=num_workers,
            pool=pool,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
        )
        steps = primed(steps, dataset, source)
        if batches_per_epoch is not None and rotates(source):
            raise ValueError(
                "batches_per_epoch cannot be used with a Mix that has a length, since both say how "
                "long an epoch is.\nLeave one out."
            )
        stream = dataset if source is None else None
        if type(stream) is Interleave and not is_one_shot(stream):
            source = stream  # The workers read it.
        pad_to = settings.batch_size if pad_last else 0
        rules = rules_by_path(fields)
        job = Job(source, steps, rules, collate_fn, settings.seed, pad_to, settings.max_errors)
        feed = BlockFeed(settings, job, stream) if settings.in_blocks else BatchFeed(settings, job)
        self._dataset = dataset
        self._runner = Runner(feed, dataset)
        self._backend = None if backend is None else resolve(backend, device)
        self._made_in = in_context.get()
        self._device = device
        self._fingerprint: tuple[int | None, str] | None = None

    def __iter__(self) -> Iterator[Any]:
        _lightning.before_pass(self._runner.progress)
        return Pass(self._runner, self._batcher(), indexed=False)

    def indexed(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """A pass that yields ``(indices, batch)``, for samples of any type."""
        return Pass(self._runner, self._batcher(), indexed=True)

    def __len__(self) -> int:
        """This rank's steps in an epoch. ``TypeError`` where that cannot be known."""
        runner = self._runner
        shard, progress = runner.shard(), runner.progress
        count = runner.settings.batches_per_epoch or runner.feed.count(shard)
        if count is None:
            raise TypeError(
                "this loader cannot know how many batches an epoch has.\n"
                "To fix their number, pass batches_per_epoch=."
            )
        origin = progress.origin
        if origin and not (runner.settings.batches_per_epoch or runner.settings.in_blocks):
            # The rest of an epoch that was resumed with another batch size or world size.
            rest = runner.feed.count(shard, origin.mark or 0, origin.epoch)
            if progress.at.epoch == origin.epoch and not progress.at.finished and rest is not None:
                return origin.step + rest
        return count

    def __repr__(self) -> str:
        settings = self._runner.settings
        return (
            f"Loader({type(self._dataset).__name__}, batch_size={settings.batch_size}, "
            f"num_workers={settings.num_workers!r})"
        )

    @property
    def dataset(self) -> Any:
        """The source, as it was given."""
        return self._dataset

    @property
    def sampler(self) -> _EpochHandle:
        """Has ``set_epoch``, for training loops that look for it here."""
        return _EpochHandle(self)

    @property
    def skipped(self) -> list[int]:
        """The rows that ``max_errors`` has skipped in the latest pass."""
        return list(self._runner.skipped)

    @property
    def worker_pids(self) -> list[int]:
        """The worker processes on this machine. They start at the first ``next()``."""
        runner = self._runner
        runner.adopt()
        with runner.lock:
            return runner.engine.pids()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded state of that epoch keeps its position."""
        self._runner.progress.set_epoch(whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as a small dict of plain JSON."""
        return _state.save(_lightning.as_trained(self._runner.progress), self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, or raise ``StateError``."""
        runner = self._runner
        epoch = state.get("epoch") if isinstance(state, Mapping) else None
        if type(epoch) is int and epoch >= 0 and not runner.settings.is_stream:
            runner.enter_epoch(epoch)  # The source's length may depend on it.
        runner.progress.load(*_state.load(state, self._identity()))
        runner.forget_position()

    def replay(self, epoch: int, step: int) -> Any:
        """Make a batch again, bit for bit, in this process and without moving the loader."""
        epoch, step = whole_number("epoch", epoch), whole_number("step", step)
        self._runner.adopt()
        with self._runner.lock:
            return replay(self._runner, epoch, step, self._batcher())

    def stats(self) -> Stats:
        """Where the time has gone. Printed, it names the bottleneck and what to try.

        [The page on workers](workers.md#finding-the-bottleneck) lists its attributes.
        """
        return self._runner.tally.report(self._runner.engine.workers)

    def close(self) -> None:
        """End the workers. Delivered batches stay valid, and a further pass starts new workers."""
        self._runner.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batcher(self) -> Batcher:
        return self._backend or resolve(in_context.get() or self._made_in, self._device)

    def _identity(self) -> _state.Identity:
        runner = self._runner
        source = self._dataset if runner.settings.is_stream else runner.feed.job.source
        length = None if runner.settings.is_stream else len(source)
        if self._fingerprint is None or self._fingerprint[0] != length:
            self._fingerprint = length, fingerprint(source)
        order = runner.feed.order
        return _state.Identity(runner.settings, runner.shard(), self._fingerprint[1], length, order)


class _EpochHandle:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        _lightning.set_epoch(self._loader._runner.progress, whole_number("epoch", epoch))
