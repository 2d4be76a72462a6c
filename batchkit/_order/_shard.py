"""Which share of each step a process takes."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from batchkit._core._checks import whole_number
from batchkit._core._versions import too_old


@dataclass(frozen=True)
class Shard:
    """Rank ``rank`` of ``world_size`` takes every ``world_size``-th row of the one order.

    With ``even``, all ranks take the same number of steps. A last step with too few rows borrows
    from the one before it, and where it cannot, a rank gets filler.

    ``machine`` is the range of the ranks that share this one's cache, and must be the same on all
    of them. ``ByFile`` mixes their rows. Under torchrun, ``shard="auto"`` fills it in.

    >>> import batchkit as bk
    >>> [batch.tolist() for batch in bk.Loader(range(8), 2, shard=bk.Shard(1, 2))]
    [[1, 3], [5, 7]]
    """

    rank: int
    world_size: int
    even: bool = True
    machine: range | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number("rank", self.rank))
        object.__setattr__(self, "world_size", whole_number("world_size", self.world_size, 1))
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size={self.world_size}, not {self.rank}.")
        own = self.machine
        if own is not None and not (
            isinstance(own, range)
            and own.step == 1
            and 0 <= own.start <= self.rank < own.stop <= self.world_size
        ):
            raise ValueError(
                f"machine must be a range of neighbouring ranks below {self.world_size} that holds "
                f"rank {self.rank}, not {own!r}."
            )


ShardChoice: TypeAlias = Shard | Literal["auto", False] | None
WHOLE = Shard(0, 1)


class Split(NamedTuple):
    """The share that a sampler or a stream holds by its own word, and the name of its class."""

    rank: int
    world_size: int
    by: str


def resolve_shard(choice: ShardChoice, split: Split | None) -> Shard:
    """The share that the loader takes of its order. Of one that is ``split``, it takes all."""
    if choice is False or (choice is None and split):
        return WHOLE
    if choice is None:
        _refuse_several_ranks()
        return WHOLE
    shard = choice if isinstance(choice, Shard) else _automatic()
    if split is None or shard.world_size == 1:
        return shard
    if (shard.rank, shard.world_size) != (split.rank, split.world_size):
        raise ValueError(
            f"the {split.by} holds the share of rank {split.rank} of {split.world_size}, but "
            f"shard={choice!r} names rank {shard.rank} of {shard.world_size}.\nPass shard=False "
            "to take that share as it is, or leave the splitting to the loader alone."
        )
    return WHOLE


def _automatic() -> Shard:
    """Ranks that disagreed about their machine would lose rows, so it is named only if certain."""
    shard = process_group() or _from_environment()
    rank, world, together = shard.rank, shard.world_size, ranks_on_machine()
    told = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if world == 1 or not together or told[:2] != [str(rank), str(world)]:
        return shard
    if together == world:
        return replace(shard, machine=range(world))
    # torchrun numbers the ranks machine by machine. Other launchers may go round the machines.
    if "TORCHELASTIC_RUN_ID" in os.environ and told[2].isdecimal():
        first = rank - int(told[2])
        if 0 <= first <= rank < first + together <= world:
            return replace(shard, machine=range(first, first + together))
    return shard


def _refuse_several_ranks() -> None:
    group, ranks = process_group(), os.environ.get("WORLD_SIZE", "")
    world_size = group.world_size if group else int(ranks) if ranks.isdecimal() else 1
    if world_size > 1:
        raise ValueError(
            f"this is one of {world_size} ranks{'' if group else ', as WORLD_SIZE says'}, and each "
            "would get the same rows.\nPass shard='auto' to split them between the ranks. Pass "
            "shard=False to give each rank all, or if your sampler or source splits them itself. "
            "With tensor or pipeline parallelism, ranks that share a copy of the model need the "
            "same rows: pass bk.Shard(data_parallel_rank, data_parallel_size)."
        )


def own_rank() -> int:
    """This process's rank, whether or not a loader splits its rows."""
    group, rank = process_group(), os.environ.get("RANK", "")
    return group.rank if group else int(rank) if rank.isdecimal() else 0


def group_size() -> int:
    return (process_group() or WHOLE).world_size


def ranks_on_machine() -> int | None:
    """How many ranks share this machine, if a launcher such as torchrun has said so."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return (int(ranks) or None) if ranks.isdecimal() else None


def process_group() -> Shard | None:
    if torch := joined_torch():
        return Shard(torch.get_rank(), torch.get_world_size())
    # Asking for the count would start JAX's runtime, after which it cannot join a group.
    if jax := joined_jax():
        return Shard(jax.process_index(), jax.process_count())
    return None


def joined_torch() -> Any:
    """``torch.distributed``, if this process is in a group of it."""
    torch = sys.modules.get("torch.distributed")
    return torch if torch and torch.is_available() and torch.is_initialized() else None


def joined_jax() -> Any:
    """``jax``, if this process is in a group of it."""
    jax = sys.modules.get("jax")
    # A JAX that is too old to be asked must not break a loader that has nothing to do with it.
    has_joined = getattr(getattr(jax, "distributed", None), "is_initialized", None)
    return jax if has_joined and has_joined() else None


def _from_environment() -> Shard:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size and (problem := too_old("jax")):
        raise ValueError(f"shard='auto' cannot ask JAX for its group, since {problem}")
    if not world_size or (world_size == "1" and not rank):
        return WHOLE
    try:
        return Shard(int(rank or ""), int(world_size))
    except ValueError:
        raise ValueError(
            f"shard='auto' found RANK={rank!r} and WORLD_SIZE={world_size!r}.\n"
            "Set both, with RANK from 0 to WORLD_SIZE - 1, or pass bk.Shard(rank, world_size)."
        ) from None
