"""The loader's position in a Trainer's checkpoint: a file for each process."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from batchkit._core._errors import StateError
from batchkit._loader._loader import Loader
from batchkit.integrations._loaders import length_of

_VERSION = 1
_KEYS = {"version", "processes", "batches", "accumulation", "state"}
_AFRESH = "To start the checkpoint's epoch from its beginning, pass ignore_data_skip=True."


def save(folder: Path, state: dict[str, Any], loader: Loader, args: Any) -> None:
    saved = {
        "version": _VERSION,
        "processes": args.world_size,
        "batches": length_of(loader),
        "accumulation": args.gradient_accumulation_steps,
        "state": state,
    }
    folder.mkdir(parents=True, exist_ok=True)
    _file(folder, args.process_index).write_text(json.dumps(saved), "utf-8")


def load(folder: Path, loader: Loader, args: Any) -> None:
    own = args.process_index
    saved = _read(folder, own if _file(folder, own).exists() else 0)
    if saved["processes"] == args.world_size:
        state = _read(folder, own)["state"]  # On several machines, it may be the only one here.
    else:
        states = [_read(folder, rank)["state"] for rank in range(saved["processes"])]
        state = states[0] if all(other == states[0] for other in states) else states
    # The Trainer works out its place in the epoch from these two, and would end it early or late.
    then = saved["batches"], saved["accumulation"]
    now = length_of(loader), args.gradient_accumulation_steps
    if then != now and (then[0], now[0]) != (None, None):
        raise StateError(
            f"{folder} was saved with {then[0]} batches an epoch and {then[1]} to a step, but now "
            f"there are {now[0]} and {now[1]}, so the Trainer would lose or repeat rows.\nResume "
            "as before. A loader that has batches_per_epoch can resume with another batch size or "
            f"number of processes. {_AFRESH}"
        )
    loader.load_state_dict(state)


def _file(folder: Path, rank: int) -> Path:
    return folder / f"batchkit_loader_{rank}.json"


def _read(folder: Path, rank: int) -> dict[str, Any]:
    path = _file(folder, rank)
    try:
        saved = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StateError(
            f"{path} does not exist, so the loader's position is not known.\nResume from a whole "
            f"checkpoint of a run with use_loader. {_AFRESH}"
        ) from None
    except (ValueError, RecursionError) as cause:
        raise StateError(f"{path} is damaged: {cause}.\n{_AFRESH}") from cause
    fits = isinstance(saved, dict) and saved.keys() >= _KEYS and saved["version"] == _VERSION
    if not (fits and type(saved["processes"]) is int and saved["processes"] > 0):
        raise StateError(f"{path} is damaged, or is from a newer batchkit.\n{_AFRESH}")
    return dict(saved)
