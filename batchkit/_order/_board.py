"""Notes that ranks leave for each other in their group's store. Nobody ever waits for one.

Neither library has a public way to its store. Once the rank that serves it has ended, there are
simply no notes.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from batchkit._core._errors import BackendError

from ._shard import Shard, joined_jax, joined_torch, process_group

_inherited = False  # A forked child shares its parent's connection, and must keep off it.


def _after_fork() -> None:
    global _inherited
    _inherited = joined_torch() is not None or joined_jax() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def has_board(shard: Shard) -> bool:
    """Whether a group's ranks are the shard's. In any other layout they may read different data."""
    return not _inherited and process_group() == Shard(shard.rank, shard.world_size)


def post(topic: str, rank: int, note: Any) -> None:
    key, text = _key(topic, rank), json.dumps(note)
    with _asking():
        if torch := joined_torch():
            torch.distributed_c10d._get_default_store().set(key, text)
        else:
            _jax_client().key_value_set(key, text, allow_overwrite=True)


def read(topic: str, rank: int) -> Any:
    """A rank's note, or None if it has left none so far."""
    key = _key(topic, rank)
    with _asking():
        if torch := joined_torch():
            store = torch.distributed_c10d._get_default_store()
            return json.loads(store.get(key)) if store.check([key]) else None
        return json.loads(_jax_client().key_value_try_get(key))
    return None


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    try:
        with contextlib.suppress(RuntimeError):
            yield
    except AttributeError as error:
        tested = "torch 2.13" if joined_torch() else "JAX 0.10"
        raise BackendError(
            f"the group's store cannot be reached ({error}), so the ranks cannot check that they "
            f"split the same order.\nInstall {tested}, or upgrade batchkit."
        ) from error


def _key(topic: str, rank: int) -> str:
    # torchrun's store outlives the ranks that it restarts.
    return f"batchkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/{rank}"


def _jax_client() -> Any:
    distributed: Any = sys.modules.get("jax._src.distributed")
    return distributed.global_state.client
