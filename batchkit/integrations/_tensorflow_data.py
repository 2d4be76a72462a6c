"""Columns, and a generator of their arrays, as a ``tf.data.Dataset``."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from batchkit._core._dtypes import is_ml_dtype
from batchkit._core._tensors import in_field
from batchkit._loader._handle import Handle
from batchkit.backends._batcher import lacks_dtype
from batchkit.backends._tensorflow import _tf

from ._layout import Column, each

_EXIT_SECONDS = 30  # For a batch that is being read when the program ends.


def dataset_of(handle: Handle, elements: Callable[[], Iterator[Any]], spec: Any) -> Any:
    tf, exiting = _tf(), _exit_flag()

    def until_exit() -> Iterator[Any]:
        if exiting.is_set():
            return
        for element in elements():
            yield element
            if exiting.is_set():
                return

    options = no_prefetch()
    settings = handle.settings
    if (
        handle.shard.world_size > 1
        or settings._split
        or (settings.shard is False and settings.has_sampler)
    ):
        # A strategy with several workers would shard the shard.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return tf.data.Dataset.from_generator(until_exit, output_signature=spec).with_options(options)


def no_prefetch() -> Any:
    """TensorFlow would read ahead unasked, and a saved state would skip what it had read."""
    options = _tf().data.Options()
    options.experimental_optimization.inject_prefetch = False
    return options


@functools.cache
def _exit_flag() -> threading.Event:
    exiting = threading.Event()
    atexit.register(_stop_reading, exiting)
    return exiting


def _stop_reading(exiting: threading.Event) -> None:
    """Python ends a thread that reads ahead at exit, and TensorFlow then waits for it for ever."""
    exiting.set()
    quiet, deadline = 0, time.monotonic() + _EXIT_SECONDS
    # After its last batch a thread comes back once more, to let go of the generator.
    while quiet < 5 and time.monotonic() < deadline:
        time.sleep(0.01)
        quiet = 0 if _tensorflow_runs_python() else quiet + 1


def _tensorflow_runs_python() -> bool:
    outermost = (list(traceback.walk_stack(top))[-1][0] for top in sys._current_frames().values())
    return any(frame.f_globals.get("__name__", "").startswith("tensorflow.") for frame in outermost)


def tensor_specs(columns: Any) -> Any:
    return each(_spec, columns)


def _spec(column: Column) -> Any:
    tf, dtype = _tf(), column.dtype
    if dtype.kind == "O":
        return tf.TensorSpec(column.shape, tf.string)
    try:
        return tf.TensorSpec(column.shape, tf.as_dtype(dtype if is_ml_dtype(dtype) else dtype.name))
    except TypeError as error:
        raise in_field(lacks_dtype("tensorflow", dtype), column.place.path) from error
