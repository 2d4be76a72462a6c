"""JAX."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchkit._collate._rules import Pad, Ragged, Rule
from batchkit._core._batch import Batch, TupleBatch
from batchkit._core._dtypes import DType, is_float, native
from batchkit._core._errors import BackendError, require
from batchkit._core._tensors import Array, notice_frameworks
from batchkit._core._tree import map_leaves
from batchkit._core._versions import check_version

from ._batcher import COMMON_DTYPES, Batcher, is_flat, lacks_dtype, narrowed
from ._stage import Stage, in_background

_WORTH_A_THREAD = 1 << 20
_WIDE = 8  # So many columns of one kind are sooner split on the device than put there one by one.


@functools.cache
def _jax() -> Any:
    jax = require("jax", "The jax backend")
    check_version("jax")
    trees = jax.tree_util

    # The rows stay out of the tree: there they would retrace at every step, or go stale.
    def flatten(batch: Batch) -> tuple[list[Any], tuple[Any, ...]]:
        # As for a dict, the order of the keys is not part of the structure.
        keys = tuple(sorted(batch, key=repr))
        return [(trees.DictKey(key), batch[key]) for key in keys], keys

    trees.register_pytree_with_keys(Batch, flatten, lambda keys, values: Batch(zip(keys, values)))
    trees.register_pytree_with_keys(
        TupleBatch,
        lambda batch: ([(trees.SequenceKey(at), value) for at, value in enumerate(batch)], None),
        lambda _, values: TupleBatch(values),
    )
    return jax


def _is_a_place(device: Any) -> bool:
    jax = _jax()
    placed = not isinstance(getattr(device, "mesh", None), jax.sharding.AbstractMesh)
    return placed and isinstance(device, (jax.Device, jax.sharding.Sharding))


def _for_rank(sharding: Any, rank: int) -> Any:
    """One sharding serves all fields, so a field with fewer axes takes the start of its spec."""
    named = _jax().sharding
    if not isinstance(sharding, named.NamedSharding) or len(sharding.spec) <= rank:
        return sharding
    spec = named.PartitionSpec(*tuple(sharding.spec)[:rank])
    return named.NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def _fitted(array: Array) -> Array:
    dtype = array.dtype
    if dtype.kind in "iu" and dtype.itemsize == 8 and not _jax().config.jax_enable_x64:
        # JAX would wrap the values around without a word.
        mend = "To keep 64 bits: jax.config.update('jax_enable_x64', True)."
        return narrowed(array, f"{dtype.kind}4", "jax", mend)
    return array.astype(native(dtype), copy=False)


def _put(value: Any, device: Any) -> Any:
    jax = _jax()
    if not isinstance(device, jax.sharding.Sharding):
        return jax.device_put(value, device)
    sharding = _for_rank(device, value.ndim)
    try:
        if sharding.is_fully_addressable or not getattr(value, "is_fully_addressable", True):
            return jax.device_put(value, sharding)
        # Each process holds only its own rows of the step.
        return jax.make_array_from_process_local_data(sharding, np.asarray(value))
    except ValueError as error:
        raise BackendError(
            f"shape {value.shape} cannot be split as {getattr(sharding, 'spec', sharding)} over "
            f"{len(sharding.device_set)} devices.\nMake batch_size a multiple of the devices that "
            "split the rows, and pass pad_last=True or drop_last=True for a short last batch. For "
            "a padded axis, use bk.Pad(multiple_of=...)."
        ) from error


def _place(device: Any) -> Any:
    """Where arrays go. The default may be set for one thread, and may be a platform's name."""
    jax = _jax()
    place = jax.config.jax_default_device if device is None else device
    return jax.local_devices(backend=place)[0] if place is None or type(place) is str else place


class JaxBatcher(Batcher):
    """Batches of ``jax.Array``.

    ``device`` is a ``jax.Device``, a name such as ``"gpu:0"``, or a ``jax.sharding.Sharding``.
    """

    name = "jax"
    _immutable = True

    def __init__(self, *, device: Any = None) -> None:
        jax = _jax()
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            try:
                numbered = dict(enumerate(jax.local_devices(backend=platform) if platform else []))
                device = numbered[int(number or 0)]
            except (RuntimeError, KeyError, ValueError) as error:
                known = jax.local_devices()
                raise BackendError(f"jax has no device {device!r}.\nIt has: {known}.") from error
        elif device is not None and not _is_a_place(device):
            raise BackendError(
                f"jax cannot use {device!r} as a device.\nPass a name such as 'gpu:0', a "
                "jax.Device, or a sharding such as NamedSharding(mesh, PartitionSpec('rows'))."
            )
        super().__init__(device=device)

    def from_numpy(self, array: Array) -> Any:
        fitted = _fitted(array)
        try:
            return _put(fitted, self.device)
        except (TypeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "dtype" not in str(error):
                raise
            raise lacks_dtype("jax", array.dtype) from error

    def to_numpy(self, tensor: Any) -> Array:
        try:
            return np.asarray(tensor)
        except TypeError as error:
            raise BackendError(f"this jax array has no numpy form: {error}") from error

    def owns(self, value: Any) -> bool:
        return isinstance(value, _jax().Array)

    def _wrap(self, tree: Any) -> Any:
        if type(self) is JaxBatcher and self.device is None and is_flat(tree):
            # One call for all fields takes half the time. Field by field, an error names its field.
            with contextlib.suppress(BackendError):
                notice_frameworks()
                arrays = tree.values() if type(tree) is dict else tree
                made = _jax().device_put([_fitted(array) for array in arrays])
                return dict(zip(tree, made)) if type(tree) is dict else tuple(made)
        return super()._wrap(tree)

    def _stage(self) -> Stage | None:
        place = _place(self.device)
        on_host = isinstance(place, _jax().Device) and place.platform == "cpu"
        return None if on_host or type(self) is not JaxBatcher else JaxStage(self)

    def _check_sharded(self, rules: Mapping[str, Rule], ends_unevenly: Callable[[], bool]) -> None:
        # JAX takes each process at its word, and would make another global array on each.
        sharding = self.device
        if getattr(sharding, "is_fully_addressable", True):
            return
        shape = (len(sharding.device_set),) * max(len(getattr(sharding, "spec", ())), 1)
        parts = {device: str(part) for device, part in sharding.devices_indices_map(shape).items()}
        if {parts[device] for device in sharding.addressable_devices} == set(parts.values()):
            raise BackendError(
                "each process has other rows, but the sharding says that all hold the same.\n"
                "Split the rows over the processes in its PartitionSpec, or pass shard=False."
            )
        if ends_unevenly():
            raise BackendError(
                "the processes would have different numbers of rows in the epoch's last step, so "
                "those cannot form one global array.\nPass pad_last=True or drop_last=True."
            )
        for path, rule in rules.items():
            if isinstance(rule, Ragged) or (isinstance(rule, Pad) and rule.length is None):
                raise BackendError(
                    f"field {path!r} would have another shape in each process, so they cannot form "
                    "one global array.\nUse bk.Pad(length=...) for it."
                )

    def _on(self, device: Any) -> Batcher:
        return super()._on(JaxBatcher(device=device).device)

    def _moved(self, tensor: Any, device: Any, dtype: DType | None) -> Any:
        jax = _jax()
        if dtype is not None and isinstance(tensor.dtype, np.dtype) and is_float(tensor.dtype):
            tensor = tensor.astype(jax.dtypes.canonicalize_dtype(dtype))
        return tensor if device is None else _put(tensor, self._on(device).device)


class JaxStage(Stage):
    """Puts large and wide batches on a thread, since ``device_put`` copies before it returns."""

    def __init__(self, batcher: JaxBatcher) -> None:
        self._batcher = batcher
        self._stacks = not isinstance(batcher.device, _jax().sharding.Sharding)

    def send(self, tree: Any) -> Callable[[], Any]:
        jax, wrap = _jax(), self._batcher._wrap
        sizes: list[int] = []
        map_leaves(
            lambda leaf, _: sizes.append(leaf.nbytes if type(leaf) is np.ndarray else 0), tree
        )
        if len(sizes) < _WIDE and sum(sizes) < _WORTH_A_THREAD:
            self.depth = 0
            return lambda: wrap(tree)
        self.depth, default = 2, jax.config.jax_default_device

        def put() -> tuple[Any, Any]:
            with jax.default_device(default):
                wide = self._stacks and type(tree) is dict and len(tree) >= _WIDE
                return _settings(), self._by_stacks(tree) if wide else wrap(tree)

        done = in_background(put)

        def receive() -> Any:
            # What fails is tried again, since the thread may have had other settings.
            with contextlib.suppress(Exception):
                settings, made = done()
                if settings == _settings():
                    return made
            return wrap(tree)

        return receive

    def _by_stacks(self, tree: dict[Any, Any]) -> dict[Any, Any]:
        # Only columns of one axis, since each new shape has to be compiled.
        kinds = collections.defaultdict(list)
        for key, part in tree.items():
            if type(part) is np.ndarray and part.ndim == 1 and part.dtype.num in COMMON_DTYPES:
                kinds[part.dtype, len(part)].append(key)
        made: dict[Any, Any] = {}
        for keys in kinds.values():
            if len(keys) >= _WIDE:
                stack = self._batcher.from_numpy(np.stack([tree[key] for key in keys]))
                made.update(zip(keys, _unstack()(stack)))
        made.update(self._batcher._wrap({key: tree[key] for key in tree if key not in made}))
        return {key: made[key] for key in tree}


def _settings() -> tuple[Any, ...]:
    """What decides an array's dtype and place. A ``with`` block sets it for one thread only."""
    jax = _jax()
    return jax.config.jax_enable_x64, jax.config.jax_default_device


@functools.cache
def _unstack() -> Any:
    return _jax().jit(lambda stack: tuple(stack))
