"""Which share of each step a process takes."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from batchkit._core._checks import whole_number


@dataclass(frozen=True)
class Shard:
    """Rank ``rank`` of ``world_size`` takes every ``world_size``-th row of the one order.

    With ``even``, all ranks take the same number of steps: one that has no row for the last step
    gets filler.

    >>> import batchkit as bk
    >>> [batch.tolist() for batch in bk.Loader(range(8), 2, shard=bk.Shard(1, 2))]
    [[1, 3], [5, 7]]
    """

    rank: int
    world_size: int
    even: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number("rank", self.rank))
        object.__setattr__(self, "world_size", whole_number("world_size", self.world_size, 1))
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size={self.world_size}, not {self.rank}.")


ShardChoice: TypeAlias = Shard | Literal["auto", False] | None
WHOLE = Shard(0, 1)


def resolve_shard(choice: ShardChoice, *, has_sampler: bool) -> Shard:
    if isinstance(choice, Shard):
        return choice
    if choice is False or (choice is None and has_sampler):
        return WHOLE
    group = _process_group()
    if choice is not None:
        return group or _from_environment()
    if group is not None and group.world_size > 1:
        raise ValueError(
            f"this is one of {group.world_size} ranks, and each would get the same rows.\nPass "
            "shard='auto' to split them between the ranks, or shard=False to give each rank all."
        )
    return WHOLE


def group_size() -> int:
    return (_process_group() or WHOLE).world_size


def ranks_on_machine() -> int | None:
    """How many ranks share this machine, if a launcher such as torchrun has said so."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return (int(ranks) or None) if ranks.isdecimal() else None


def _process_group() -> Shard | None:
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return Shard(torch.get_rank(), torch.get_world_size())
    jax = sys.modules.get("jax")
    # Asking for the count would start JAX's runtime, after which it cannot join a group.
    if jax is not None and _has_joined(jax):
        return Shard(jax.process_index(), jax.process_count())
    return None


def _has_joined(jax: Any) -> bool:
    distributed: Any = getattr(jax, "distributed", None)
    if hasattr(distributed, "is_initialized"):
        return bool(distributed.is_initialized())
    # Before JAX 0.5.1 there is only the state that this function reads.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "client", None) is not None


def _from_environment() -> Shard:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size or (world_size == "1" and not rank):
        return WHOLE
    try:
        return Shard(int(rank or ""), int(world_size))
    except ValueError:
        raise ValueError(
            f"shard='auto' found RANK={rank!r} and WORLD_SIZE={world_size!r}.\n"
            "Set both, with RANK from 0 to WORLD_SIZE - 1, or pass bk.Shard(rank, world_size)."
        ) from None
