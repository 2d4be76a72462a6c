"""How far a loop over a ``tf.data.Dataset`` has come, when TensorFlow reads ahead of it.

Nothing tells a generator who reads it. So the dataset has a class that notes how its methods change
it, and that knows the iterators that it gives. For any other reader, a state is refused.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchkit._core._errors import BackendError, StateError
from batchkit._loader._consumer import Consumer, Step
from batchkit._order._position import Point
from batchkit.backends._tensorflow import _tf

from ._keras_feed import called_by
from ._tensorflow_data import no_prefetch

_KEY = np.zeros((), np.int64)
_MAY_READ_AHEAD = ("map", "prefetch", "with_options")
_LEAVE_OUT = ("filter", "skip", "take")
_FOLLOWED = (*_MAY_READ_AHEAD, *_LEAVE_OUT, "enumerate", "repeat")


class _Reader(Consumer):
    counts_filler = False

    def took(self, step: Step) -> None:
        if self.counts_filler and step.real < step.size:
            raise BackendError(
                "Keras would count the filler of pad_last in its loss and metrics.\n"
                "Leave out pad_last, or use bk.integrations.keras.as_dataset."
            )


class _Unknown(_Reader):
    def reached(self) -> Point | None:
        raise StateError(
            "TensorFlow may have read more batches than your loop has seen, so this state could "
            "lose rows.\nTo save within an epoch, iterate the dataset of as_dataset in Python, "
            "behind nothing but map, prefetch, take, repeat and enumerate. To save at the end of "
            "one, first call loader.set_epoch with the number of the next."
        )


class _Counted(_Reader):
    """For a loop that gets one element for each batch, in order."""

    def __init__(self) -> None:
        tf = _tf()
        # Counting in Python doubles an element's cost, and a strategy takes over a Variable.
        with tf.device("CPU:0"):
            self._seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        self._starts: collections.deque[Point] = collections.deque()
        self._taken = 0

    def counting(self, numbered: Any) -> Any:
        """The count is a last stage, so it also sees what a ``tf.function`` takes."""

        def count(number: Any, element: Any) -> Any:
            self._seen.insert(_KEY, number + 1)  # This is stateful, so no thread runs it ahead.
            return element

        plain = _tf().autograph.experimental.do_not_convert(count)
        return numbered.map(plain).with_options(no_prefetch())

    def took(self, step: Step) -> None:
        super().took(step)
        self._starts.append(step.before)
        self._taken += 1
        if self._taken % 256 == 0:
            self._forget_seen()

    def reached(self) -> Point | None:
        self._forget_seen()
        return self._starts[0] if self._starts else None

    def _forget_seen(self) -> None:
        unseen = max(self._taken - int(self._seen.lookup(_KEY)), 0)
        while len(self._starts) > unseen:
            self._starts.popleft()


class _Chain(NamedTuple):
    """What has been done to the dataset."""

    reads_ahead: bool = False
    one_to_one: bool = True  # Its n-th element comes from the n-th batch that is read.
    cut: bool = False
    repeats: bool = False

    def then(self, method: str) -> _Chain:
        leaves_gaps = method in ("filter", "skip") or (method == "repeat" and self.cut)
        return _Chain(
            self.reads_ahead or method in _MAY_READ_AHEAD,
            self.one_to_one and not leaves_gaps,
            self.cut or method == "take",
            self.repeats or method == "repeat",
        )


class Readers:
    """Tells a pass which iterator it is for: the latest, if that is still waiting for one."""

    def __init__(self, unmarked_filler: bool) -> None:
        self._unmarked_filler = unmarked_filler
        self._latest: tuple[weakref.ref[Any], Consumer, bool] | None = None

    def follow(self, dataset: Any) -> Any:
        return _followed(dataset, self, _Chain())

    def expect(self, iterator: Any, consumer: _Reader, repeats: bool) -> None:
        if self._unmarked_filler:
            consumer.counts_filler = called_by("fit", "evaluate")
        self._latest = weakref.ref(iterator), consumer, repeats

    def consumer(self) -> Consumer:
        if self._latest is None or self._latest[0]() is None:
            return _Unknown()
        _, consumer, repeats = self._latest
        if not repeats:
            self._latest = None
        return consumer


def _followed(dataset: Any, readers: Readers, chain: _Chain) -> Any:
    own = _tf().data.Dataset.with_options(dataset, _tf().data.Options())  # Always a new object.
    plain: Any = type(own)
    own.__class__ = _followed_class(plain)
    own._batchkit = readers, chain
    return own


@functools.cache
def _followed_class(plain: Any) -> type:
    def noting(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(plain, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            made, (readers, chain) = getattr(plain, name)(self, *args, **kwargs), self._batchkit
            chain = chain.then(name)
            if name == "map" and False in (kwargs.get("deterministic"), *args[2:3]):
                chain = chain._replace(one_to_one=False)
            return _followed(made, readers, chain)

        return method

    def iterate(self: Any) -> Any:
        tf, (readers, chain) = _tf(), self._batchkit
        consumer: _Reader
        if not tf.executing_eagerly():
            return plain.__iter__(self)
        if not chain.reads_ahead:
            iterator, consumer = plain.__iter__(self), _Reader()
        elif chain.one_to_one and self.options().deterministic is not False:
            consumer = _Counted()
            iterator = iter(consumer.counting(plain.enumerate(self)))
        else:
            iterator, consumer = plain.__iter__(self), _Unknown()
        readers.expect(iterator, consumer, chain.repeats)
        return iterator

    methods = {name: noting(name) for name in _FOLLOWED}
    return type("LoaderDataset", (plain,), {**methods, "__iter__": iterate})
