"""``Loader``."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchkit._collate._rules import Fields, rules_by_path
from batchkit._core._checks import whole_number
from batchkit._core._errors import SourceError
from batchkit._core._loop_hooks import loop_hooks
from batchkit._order._by_file import ByFile
from batchkit._order._position import LARGEST
from batchkit._order._shard import ShardChoice
from batchkit._routes._choice import route_for
from batchkit._workers._engine import Pool
from batchkit.backends._batcher import Batcher
from batchkit.backends._choice import in_context, resolve
from batchkit.sources._combined import held_still
from batchkit.sources._recognise import by_number
from batchkit.sources._streams._streams import warn_of_idle_workers
from batchkit.sources._undecoded import without_needless_decoding
from batchkit.transforms._chain import Transform, bound, ops_of

from . import _state
from ._describe import describe
from ._find import find
from ._handle import Handle
from ._identity import Identity
from ._pass import Pass
from ._replay import replay
from ._runner import Runner
from ._settings import Settings
from ._skip import skip
from ._stats import Stats


class Loader:
    """Batches from a source, for any framework.

    The batches follow from the settings, the epoch and the shard: the workers and the backend never
    change them. A new loader starts at epoch 0, and each pass that delivers a batch uses one up.
    [The loader's page](loader.md) has its guarantees in full.

    >>> import batchkit as bk
    >>> rows = [{"x": i, "name": f"row {i}"} for i in range(5)]
    >>> for batch in bk.Loader(rows, batch_size=3):
    ...     print(batch["x"], batch["name"][0], batch.indices)
    [0 1 2] row 0 [0 1 2]
    [3 4] row 3 [3 4]

    Args:
        dataset: Columns, an object with ``__len__`` and ``__getitem__``, or any other iterable,
            which is read as a stream.
        batch_size: Rows in a batch, on each rank.
        shuffle: Permute all rows anew in each cycle, in constant memory, or with a ``ByFile`` read
            a few files at a time. Not for streams.
        shuffle_window: Permute each run of this many samples. The runs do not overlap.
        seed: Decides the order and the [random draws](loader.md#randomness). Global seeds do not.
        sampler: An iterable of row numbers. After its first 32 rows it is read three steps at a
            time, and each worker adds two steps to that.
        batch_sampler: An iterable of lists of row numbers, one for each batch, or a ``ByLength``.
        drop_last: Drop an incomplete last step. Of batch samplers, only ``ByLength`` allows it.
        pad_last: Fill a short batch with copies of its last row, for which ``valid`` is False.
        batches_per_epoch: Cycle the source, and cut that endless run into epochs this long.
        shard: This process's share: a ``Shard``, ``"auto"`` to ask the process group, or False
            for all rows.
        transform: A function of one sample, or ``bk.transforms`` joined with ``+``.
        fields: Maps a field's path to a rule, such as ``Pad()``, or to a function of its values.
        collate_fn: A function of the list of samples, in place of collation.
        batch_transform: A function of each collated numpy batch, which gives the batch to deliver.
        index_field: Also give ``indices`` as a field of this name, or as a tuple's last item.
        max_errors: Skip and log up to this many bad samples in an epoch.
        backend: A name such as ``"torch"``, or a ``Batcher``. None takes the one in force.
        device: Where the backend puts the tensors.
        num_workers: How many workers; 0 works in this process, and ``"auto"`` measures and chooses.
        pool: The kind of worker: ``Processes()``, the default, ``Threads()`` or Ray's ``Actors()``.
        prefetch_factor: Tasks under way for each worker. None keeps 2, up to 16 for a very quick
            loop, and up to 48 behind a slow task, but only 2 with a sampler or a generator.
        timeout: Seconds to wait for a worker's task. None and 0 set no limit.
    """

    # Lightning reads this from whatever has a `sampler`. Samplers get their epoch from the loader.
    batch_sampler = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | ByFile = False,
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
        batch_transform: Callable[[Any], Any] | None = None,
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
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(
                f"batch_transform must be a function of a batch, not {batch_transform!r}."
            )
        rules = rules_by_path(fields)
        sees_rows = transform is not None or collate_fn is not None
        source = by_number(
            dataset, only_collated=not (sees_rows or any(map(callable, rules.values())))
        )
        settings = Settings(
            is_stream=source is None,
            one_to_one=all(op._one_to_one for op in ops_of(transform)),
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
        ops, read = bound(transform, dataset)
        read = without_needless_decoding(read, ops, rules if collate_fn is None else {})
        if settings.has_sampler:
            source = held_still(source)
        identified = dataset if source is None else source  # What a state is checked against.
        if read is not dataset:
            source = held_still(by_number(read)) if settings.has_sampler else by_number(read)
        kind = route_for(read, is_stream=source is None, in_blocks=settings.in_blocks)
        if source is None and not ops and settings.num_workers not in (0, "auto"):
            warn_of_idle_workers(read)
        cuts_here = settings.num_workers == 0 or kind.pipeline_type.cuts_batches
        pipeline = kind.pipeline_type(
            read if kind.pipeline_type.reads_streams else source,
            ops,
            rules,
            collate_fn,
            batch_transform,
            settings.seed,
            settings.batch_size if pad_last else 0,
            settings.max_errors,
            ops_may_wait=cuts_here and shuffle_window is None,
        )
        self._dataset = dataset
        self._runner = Runner(settings, settings.route(kind, pipeline, source, read), dataset)
        self._backend = None if backend is None else resolve(backend, device)
        self._made_in = in_context.get()
        self._device = device
        self._identity = Identity(self._runner, identified)

    def __iter__(self) -> Iterator[Any]:
        return _only_next(Handle(self).open())

    def indexed(self) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """A pass that yields ``(indices, batch)``, for samples of any type."""
        return _only_next(Handle(self).open(indexed=True))

    def peek(self) -> Any:
        """The batch that a pass would start with. Nothing moves, and no row is used up.

        A stream or a sampler may give its rows only once, so their batch is kept for the next pass.
        """
        runner = self._runner
        runner.adopt()
        with runner.lock, runner.keeping_epoch():
            batches = Handle(self).open(keep=1)
            try:
                return batches.peek_at_copy()
            except StopIteration:
                raise SourceError(
                    "the loader's next pass has no batch to look at.\nCheck that the source has "
                    "rows, and with drop_last enough for one batch. After load_state_dict, "
                    "set_epoch may have asked for the rest of an epoch that was finished."
                ) from None
            finally:
                # Rows by number are read again, so that the pass sees the source as it is by then.
                batches.rewind(reuse=runner.route.once is not None)

    def __len__(self) -> int:
        """This rank's steps in an epoch. ``TypeError`` where that cannot be known."""
        runner = self._runner
        route, shard, tracker = runner.route, runner.shard(), runner.tracker
        count = route.per_epoch or route.count(shard)
        if count is None:
            raise TypeError(
                "this loader cannot know how many batches an epoch has.\n"
                "To fix their number, pass batches_per_epoch=."
            )
        since = tracker.recounted
        if since and not route.per_epoch:
            # The rest of an epoch that was resumed with another batch size or world size.
            rest = route.count(shard, since.mark, since.epoch)
            if tracker.at.epoch == since.epoch and not tracker.at.finished and rest is not None:
                return since.step + rest
        return count

    def __repr__(self) -> str:
        return describe(type(self).__name__, self._runner, self._backend, self._device)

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
        self._runner.tracker.set_epoch(whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as a small dict of plain JSON."""
        runner = self._runner
        runner.adopt()
        with runner.lock, runner.mixes.turn():
            return runner.tracker.save(runner.shard(), self._identity.rows, self._identity.describe)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from a saved position, or raise ``StateError``.

        ``state`` may be a list of the states of all ranks, which ``Streams`` needs to go on with
        another world size. A state that is refused leaves the loader as it was.

        The fingerprint of data in memory covers up to 64 MiB of arrays, 16 MiB of Python's own
        values or about 200,000 separate arrays, and leaves out objects that serde does not know.
        Within a pass, one fingerprint serves for a second, or a hundred times as long as it took.

        Of a dataset class of your own, eight rows are read twice under fixed seeds, and what does
        not repeat is left out. If only some fields differ, the loader looks again at the first
        ``next()``. No row is read for a state between two epochs, or with ``shard=False`` in a
        process group.

        ``ByFile``'s order also depends on its settings and on the sizes of the files' pieces, so
        these must stay the same. To pass over steps, call ``skip``, and do not edit the state.
        """
        runner = self._runner
        runner.adopt()
        if not isinstance(state, Mapping):
            state = _state.among(state, runner.route, runner.shard())
        epoch = state.get("epoch") if isinstance(state, Mapping) else None
        if type(epoch) is int and 0 <= epoch < LARGEST and not runner.settings.is_stream:
            runner.enter_epoch(epoch)  # The source's length may depend on it.
        with runner.lock, runner.mixes.turn():
            self._identity.load(state)
        runner.drop_spare()
        if runner.settings.is_stream and runner.pipeline.former != runner.route.former:
            runner.close()  # Workers that are kept have the pipeline as it was.
            runner.pipeline.former, runner.pipeline.epoch = runner.route.former, None

    def skip(self, steps: int) -> None:
        """Move on by that many steps without reading them, as if they had been delivered.

        It works between passes and inside one, and goes on into later epochs. Call it on all ranks.
        A pass whose end is skipped stops, and a pass over an epoch that was skipped is empty.
        """
        steps = whole_number("steps", steps)
        self._runner.adopt()
        with self._runner.lock:
            skip(self._runner, steps)

    def find(
        self, indices: ArrayLike | range, epoch: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of these rows, the step of an epoch and the rank that deliver it, or -1.

        No row is read, and the loader does not move. With ``batches_per_epoch`` or
        ``Windows.sampler``, a row may come several times in an epoch: ask for it alone to get them
        all. With ``ByFile`` over remote files, a row of another machine has its step and the
        rank -1.
        """
        epoch = whole_number("epoch", epoch)
        self._runner.adopt()
        with self._runner.lock:
            return find(self._runner, indices, epoch)

    def replay(self, epoch: int, step: int) -> Any:
        """Make a batch again, bit for bit, in this process and without moving the loader."""
        epoch, step = whole_number("epoch", epoch), whole_number("step", step)
        self._runner.adopt()
        with self._runner.lock:
            return replay(self._runner, epoch, step, Handle(self).batcher())

    def stats(self) -> Stats:
        """Where the time has gone. Printed, it names the bottleneck and what to try.

        ``source``, ``transform``, ``collate`` and ``transport`` are the seconds in each stage,
        summed over all workers. ``waiting`` is the time that the loop spent in ``next()``, and
        ``consumer`` the time between. ``batches``, ``rows`` and ``num_workers`` are counts.
        [``bottleneck``](workers.md#finding-the-bottleneck) names the slowest stage, or
        ``"consumer"`` if the loop waits for under a tenth as long as it works.
        """
        return self._runner.tally.report(self._runner.engine.workers)

    def close(self) -> None:
        """End the workers. Delivered batches stay valid, and a further pass starts new workers."""
        self._runner.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _only_next(batches: Pass) -> Iterator[Any]:
    """A pass without the methods for integrations. Unlike a generator, it goes on after errors."""
    return map(next, itertools.repeat(batches))


class _EpochHandle:
    def __init__(self, loader: Loader) -> None:
        self._handle = Handle(loader)

    def set_epoch(self, epoch: int) -> None:
        epoch, hooks = whole_number("epoch", epoch), loop_hooks()
        if hooks is None:
            self._handle.set_epoch(epoch)
        else:
            hooks.set_epoch(self._handle, epoch)
