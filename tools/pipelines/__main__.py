"""Read a request from each line of the input, and answer with all that a user could observe."""

import dataclasses
import hashlib
import json
import logging
import os
import re
import sys
import tempfile
import warnings

import numpy as np
import torch

import batchkit as bk

from . import build

MOST_STEPS = 40


def described(value):
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        data = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
        return {kind: described(data.numpy()), "dtype": str(value.dtype)}
    if isinstance(value, np.ndarray):
        same = np.where(np.isnan(value), np.nan, value) if value.dtype.kind == "f" else value
        data = repr(value.tolist()).encode() if value.dtype.hasobject else same.tobytes()
        flags = f"writable={value.flags.writeable} contiguous={value.flags.c_contiguous}"
        digest = hashlib.sha256(data).hexdigest()[:8]
        return f"{kind} {value.dtype!r} {value.shape} {flags} {value.ravel()[:6].tolist()} {digest}"
    if dataclasses.is_dataclass(value):
        return {kind: described(vars(value))}
    if isinstance(value, dict):
        return {kind: repr(list(value)), **{repr(key): described(value[key]) for key in value}}
    if isinstance(value, (list, tuple)):
        return [kind, *map(described, value)]
    return f"{kind} {value!r}"


def described_batch(batch):
    names = ("indices", "valid", "size", "epoch", "step")
    known = isinstance(batch, (bk.Batch, bk.TupleBatch))
    return {"value": described(batch), **{n: described(getattr(batch, n)) for n in names if known}}


def described_error(error):
    message = re.sub(r"0x[0-9a-f]+", "0x", str(error).replace(os.getcwd(), "."))
    return {"error": type(error).__name__, "message": message, "row": getattr(error, "index", None)}


def attempt(function):
    try:
        return function()
    except Exception as error:
        return described_error(error)


def one_pass(loader):
    """What each step gave. A step that fails is tried once more, as the manual allows."""
    steps, errors, batches = [], 0, loader.indexed()
    while errors < 2 and len(steps) < MOST_STEPS:
        try:
            indices, batch = next(batches)
            step = {"indices": indices.tolist(), "batch": batch}
        except StopIteration:
            break
        except Exception as error:
            step, errors = described_error(error), errors + 1
        steps.append({**step, "skipped": list(loader.skipped), "state": loader.state_dict()})
    return steps


def observe(pipeline, state):
    if state is not None:
        pipeline = {**pipeline, **pipeline.get("resume_with", {})}
    with build.loader(pipeline) as loader:
        if state is not None:
            loader.load_state_dict(state)
        elif "epoch" in pipeline:
            loader.set_epoch(pipeline["epoch"])
        seen = {"length": attempt(lambda: len(loader))}
        seen["steps"] = one_pass(loader)
        seen["between"] = {"state": loader.state_dict()}
        is_cut = len(seen["steps"]) == MOST_STEPS or any("error" in step for step in seen["steps"])
        if state is not None and is_cut:  # Releases differ on where the next pass would start.
            loader.set_epoch(loader.state_dict()["epoch"] + 1)
        seen["steps"] += one_pass(loader)
        place = pipeline.get("epoch", 0), pipeline.get("resume_after", 0) // 3
        seen["replay"] = attempt(lambda: described_batch(loader.replay(*place)))
    # Only now are the batches read, so that one whose memory was used again shows it.
    for step in seen["steps"]:
        if "batch" in step:
            step["batch"] = described_batch(step["batch"])
    return seen


def main():
    logging.disable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps(os.path.dirname(bk.__path__[0])), file=answers, flush=True)
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)  # Sources write their files here.
            seen = attempt(lambda line=line: observe(*json.loads(line)))
        print(json.dumps(seen), file=answers, flush=True)


if __name__ == "__main__":
    main()
