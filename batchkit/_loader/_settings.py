"""A loader's arguments, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from batchkit._core._checks import whole_number
from batchkit._core._tree import class_names
from batchkit._order._agreement import Agreement
from batchkit._order._by_file import ByFile
from batchkit._order._by_length import ByLength, length_order
from batchkit._order._cache_needs import refuse_full_shuffle, warn_of_sampler
from batchkit._order._orders import Order, Ordering
from batchkit._order._sampler import SamplerOrder
from batchkit._order._shard import Shard, ShardChoice, Split, resolve_shard
from batchkit._order._split import split_of_sampler, split_of_stream
from batchkit._pipeline._pipeline import Pipeline
from batchkit._routes._route import Route
from batchkit._workers._engine import Pool
from batchkit.sources._source import ByNumber


@dataclass
class Settings:
    is_stream: bool
    one_to_one: bool
    batch_size: int
    shuffle: bool | ByFile
    shuffle_window: int | None
    seed: int
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Any] | None
    drop_last: bool
    pad_last: bool
    batches_per_epoch: int | None
    shard: ShardChoice
    index_field: str | None
    max_errors: int
    num_workers: int | Literal["auto"]
    pool: Pool | None
    prefetch_factor: int | None
    timeout: float | None
    _split: Split | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()

    @property
    def in_blocks(self) -> bool:
        """Whether tasks are blocks of rows, whose samples the loader cuts into batches."""
        return self.is_stream or not self.one_to_one or self.shuffle_window is not None

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def route(
        self, kind: type[Route], pipeline: Pipeline, source: ByNumber | None, dataset: Any
    ) -> Route:
        """``source`` has the rows by number; if it is None, ``dataset`` is a stream."""
        of_batches = self.sampler is None
        sampler = self.batch_sampler if of_batches else self.sampler
        order = Order(self.seed, bool(self.shuffle))
        if isinstance(sampler, ByLength):
            order = length_order(sampler, self.seed, source, self.shuffle, drop_last=self.drop_last)
        elif isinstance(self.shuffle, ByFile):
            order = self.shuffle._order(self.seed, source)
        elif isinstance(sampler, Ordering):
            order = sampler._order(self.seed, source)
        elif sampler is not None:
            order = SamplerOrder(self.seed, sampler, of_batches=of_batches)
        else:
            refuse_full_shuffle(source, shuffled=self.shuffle)
        if sampler is not None and not self.shuffle:
            warn_of_sampler(source, by_length=isinstance(sampler, ByLength))
        if self.drop_last or self.pad_last:
            order.lends = False  # Padding would only spread the same filler over two steps.
        if self.shard is not False:
            self._split = split_of_stream(dataset) if source is None else split_of_sampler(sampler)
        order.split = self._split
        if isinstance(self.shard, Shard):
            self.resolved_shard()
        sizes = self.batch_size, self.drop_last, self.batches_per_epoch, self.shuffle_window
        agreement = self._agreement(source, dataset, sampler)
        route = kind(pipeline, order, source, dataset, *sizes, agreement)
        if isinstance(self.shard, Shard):
            route.check(self.shard)
        return route

    def resolved_shard(self) -> Shard:
        """The share that the loader takes at present. A group may be joined after it is made."""
        shard = resolve_shard(self.shard, self._split)
        self._check_shard(shard)
        return shard

    def _agreement(self, source: ByNumber | None, dataset: Any, sampler: Any) -> Agreement | None:
        if not self.shard or self._split:
            return None
        names = [getattr(x, "__qualname__", type(x).__qualname__) for x in (dataset, sampler)]
        # Parts of a Hugging Face dataset are to be matched with each other, whatever their lengths.
        rows = None if source is None or "datasets.Dataset" in class_names(dataset) else len(source)
        sizes = self.batch_size, self.drop_last, self.batches_per_epoch, self.shuffle_window
        return Agreement((*names, rows, *sizes, self.shuffle, self.one_to_one), dataset)

    def _check_each(self) -> None:
        for name, least in ("batch_size", 1), ("seed", 0), ("max_errors", 0):
            setattr(self, name, whole_number(name, getattr(self, name), least))
        for name in ("shuffle_window", "batches_per_epoch", "prefetch_factor"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), 1))
        if not isinstance(self.shuffle, ByFile):
            if self.shuffle not in (None, False, True):
                raise TypeError(
                    f"shuffle must be True or False, or like bk.ByFile(), not {self.shuffle!r}."
                )
            self.shuffle = bool(self.shuffle)
        for name in ("drop_last", "pad_last"):
            if getattr(self, name) not in (None, False, True):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
            setattr(self, name, bool(getattr(self, name)))
        if self.num_workers != "auto":
            self.num_workers = whole_number("num_workers, unless it is 'auto',", self.num_workers)
        if self.timeout is not None and not self.timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        self.timeout = self.timeout or None
        shard: object = self.shard
        if not (isinstance(shard, Shard) or shard is None or shard is False or shard == "auto"):
            raise TypeError(
                f"shard must be bk.Shard(rank, world_size), 'auto' or False: {shard!r}."
            )
        if self.pool is not None and not isinstance(self.pool, Pool):
            raise TypeError(f"pool must be like bk.Processes() or bk.Threads(), not {self.pool!r}.")
        if self.index_field is not None and not isinstance(self.index_field, str):
            raise TypeError(f"index_field is the name of a field to add, not {self.index_field!r}.")
        for name in ("sampler", "batch_sampler"):
            value = getattr(self, name)
            if not (value is None or isinstance(value, (Iterable, Ordering))):
                raise TypeError(f"{name} must be iterable, not {value!r}.")

    def _check_together(self) -> None:
        batches = self.batch_sampler is not None
        samplers: tuple[object, ...] = self.sampler, self.batch_sampler
        by_length = any(isinstance(given, ByLength) for given in samplers)
        grouped = by_length and isinstance(self.shuffle, ByFile)
        shuffle = f"shuffle={self.shuffle}"
        decided = "The batch_sampler alone decides what is in a batch."
        for given, first, second, mend in (
            (self.is_stream and self.shuffle, shuffle, "a stream, which has no row numbers",
             "To shuffle it a window at a time, pass shuffle_window=1000 or so."),
            (self.is_stream and self.has_sampler, "a sampler", "a stream, which has no row numbers",
             "Leave the sampler out, or wrap the stream in bk.sources.Cached."),
            (self.shuffle and self.has_sampler and not grouped, shuffle, "a sampler",
             "The sampler decides the order: leave one out."),
            (isinstance(self.sampler, ByLength), "sampler=", "ByLength, which gives whole batches",
             "Pass it as batch_sampler=."),
            (any(isinstance(given, ByFile) for given in samplers), "ByFile",
             "sampler= or batch_sampler=", "Pass it as shuffle=."),
            (batches and self.sampler is not None, "sampler", "batch_sampler", decided),
            (batches and self.batch_size != 1, "batch_size", "batch_sampler", decided),
            (batches and self.drop_last and not by_length, "drop_last", "batch_sampler", decided),
            (batches and self.pad_last, "pad_last", "batch_sampler", decided),
            (batches and self.in_blocks, "Filter, FlatMap or shuffle_window", "batch_sampler",
             f"{decided} To apply them beforehand, use bk.sources.Cached."),
            (self.drop_last and self.pad_last, "drop_last", "pad_last", "Choose one."),
            (self.pool is not None and not self.num_workers, "pool", "num_workers=0",
             "Say how many workers it is to have."),
            (self.timeout and not self.num_workers, "timeout", "num_workers=0",
             "Only a worker can be timed out: pass num_workers=1 or more."),
        ):  # fmt: skip
            if given:
                raise ValueError(f"{first} cannot be used with {second}.\n{mend}")

    def _check_shard(self, shard: Shard) -> None:
        uncounted = self.in_blocks and self.batches_per_epoch is None
        if uncounted and shard.even and shard.world_size > 1:
            raise ValueError(
                "with a stream, Filter, FlatMap or shuffle_window, the ranks cannot know how many "
                "steps the others take.\nPass batches_per_epoch=, or if they need not agree, "
                "shard=bk.Shard(rank, world_size, even=False)."
            )
