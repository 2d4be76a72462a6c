"""Run random pipelines in this tree and in a released checkout, and compare all that they give.

Both need their kernels built in place. A pipeline that differs is made as small as it will go.
"""

import argparse
import contextlib
import json
import os
import random
import select
import shlex
import subprocess
import sys
import time
from pathlib import Path

from pipelines import choose

TOOLS = Path(__file__).resolve().parent
PATIENCE = 120  # Seconds, after which a pipeline is taken to hang.
ABSENT = "(absent)"
# A state's version and its source's fingerprint are shown to be right by the resumes.
MAY_CHANGE = ("version", "source")


class Checkout:
    """A process that runs pipelines on one checkout's batchkit."""

    def __init__(self, root):
        self.root = root.resolve()
        self.process = None

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pipelines"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=TOOLS,
            env={**os.environ, "PYTHONPATH": f"{self.root}:{TOOLS}", "PYTHONHASHSEED": "0"},
            text=True,
        )
        if (found := self.answer()) != str(self.root):
            sys.exit(f"error: wanted the batchkit in {self.root}, and got {found}")

    def ask(self, pipeline, state=None):
        if self.process is None:
            self.start()
        print(json.dumps([pipeline, state]), file=self.process.stdin, flush=True)

    def answer(self):
        ready, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        if line := ready and self.process.stdout.readline():
            return json.loads(line)
        self.close()
        return {"error": "the process died" if ready else "the process hung"}

    def close(self):
        if self.process is not None:
            with self.process:
                self.process.kill()
            self.process = None


def differences(released, here, ignored, path=()):
    """Each place where two answers differ, with both values. A state may have gained keys."""
    if isinstance(released, list) and isinstance(here, list):
        released, here = dict(enumerate(released)), dict(enumerate(here))
    elif isinstance(released, dict) and isinstance(here, dict):
        if ("error" in released) != ("error" in here):
            yield path, released, here
            return
    else:
        if released != here:
            yield path, released, here
        return
    is_state = path[-1:] == ("state",)
    for key in released if is_state else {**released, **here}:
        if key not in ignored and not (is_state and key in MAY_CHANGE):
            parts = released.get(key, ABSENT), here.get(key, ABSENT)
            yield from differences(*parts, ignored, (*path, key))


def finish_as_released(pipeline, released, here):
    """The steps after which an uneven rank stays in its epoch, as CHANGELOG.md says it does.

    Their states are marked as finished, so that all else in them is still compared.
    """
    if (pipeline.get("shard") or [True])[-1]:
        return []
    steps = []
    for at, pair in enumerate(zip(released.get("steps", ()), here.get("steps", ()))):
        theirs, ours = (step.get("state", {}) for step in pair)
        if theirs.get("finished") and ours.get("finished") is False:
            ours["finished"] = True
            steps.append(at)
    return steps


class Comparison:
    def __init__(self, released, here, ignored):
        self.released, self.here, self.ignored = released, here, ignored
        self.batches = 0

    def answers(self, pipeline, state=None):
        self.released.ask(pipeline, state)
        self.here.ask(pipeline, state)
        return self.released.answer(), self.here.answer()

    def differences(self, pipeline):
        old, new = self.answers(pipeline)
        left_open = finish_as_released(pipeline, old, new)
        yield from differences(old, new, self.ignored, ("run",))
        self.batches += sum("batch" in step for step in old.get("steps", ()))
        if "resume_after" in pipeline and old.get("steps"):
            at = min(pipeline["resume_after"], len(old["steps"])) - 1
            theirs, ours = old["steps"][at]["state"], new["steps"][at]["state"]
            old, new = self.answers(pipeline, theirs)
            resumed = {**pipeline, **pipeline.get("resume_with", {})}
            finish_as_released(resumed, old, new)
            yield from differences(old, new, self.ignored, ("resume of the released state",))
            if ours != theirs and at not in left_open:
                self.here.ask(pipeline, ours)
                new = self.here.answer()
                finish_as_released(resumed, old, new)
                yield from differences(old, new, self.ignored, ("resume of this tree's state",))

    def first_difference(self, pipeline):
        found = next(self.differences(pipeline), None)
        return None if found is None or self.was_wrong(pipeline) else found

    def was_wrong(self, pipeline):
        """Whether the pipeline is of a kind whose batches CHANGELOG.md says have changed."""
        if pipeline.get("source") == "rows-of-epoch" and "batches_per_epoch" in pipeline:
            return True
        if pipeline.get("combined") in ("mix", "mix-with-length"):  # They shuffle by default.
            return True
        if pipeline.get("combined") == "mix-with-seed" and "batches_per_epoch" in pipeline:
            return True  # The release refuses it.
        text = json.dumps(pipeline)
        if "read-only" in text and ("in-place" in text or "batchified" in text):
            return True
        # A rank without a row for the last step got filler, and borrows a row in its place.
        for key in ("shard", "resume_with"):
            options = pipeline if key == "shard" else pipeline.get(key, {})
            if options.get("shard", [False])[-1] and "batches_per_epoch" not in pipeline:
                world = options["shard"][1]
                ends = [
                    self.step_counts(pipeline, key, [rank, world, False]) for rank in (0, world - 1)
                ]
                if ends[0] != ends[1]:
                    return True
        return False

    def step_counts(self, pipeline, key, shard):
        """The released steps of a run or of its resume, on a rank that takes no filler."""
        dealing = ("rows", "combined", "order", "batch_size", "seed", "epoch", "drop_last", "shard")
        changed = {name: pipeline[name] for name in dealing if name in pipeline}
        changed[key] = shard if key == "shard" else {"shard": shard}
        self.released.ask(changed)
        steps = self.released.answer().get("steps", [])
        if key == "resume_with" and steps:
            at = min(pipeline.get("resume_after", 1), len(steps)) - 1
            self.released.ask(changed, steps[at]["state"])
            steps = self.released.answer().get("steps", [])
        return len(steps)

    def smallest(self, pipeline, difference):
        while True:
            before = pipeline
            for simpler in choose.smaller(pipeline):
                if found := self.first_difference(simpler):
                    pipeline, difference = simpler, found
                    break
            if pipeline is before:
                return pipeline, difference


def report(checkout, pipeline, difference):
    path, released, here = difference
    print(f"\nDIFFERENT at {' > '.join(map(str, path))}")
    print(f"  released: {released!r:.700}\n  here:     {here!r:.700}")
    again = ["python", sys.argv[0], str(checkout), "--pipeline", json.dumps(pipeline)]
    print(f"  again:    {shlex.join(again)}", flush=True)


def search(comparison, args):
    """Report the pipelines that differ, and return their number."""
    found, seed, deadline = [], args.seed, None
    while len(found) < args.most and (deadline is None or time.monotonic() < deadline):
        pipeline = {**choose.pipeline(random.Random(seed)), **args.force}
        seed += 1
        if difference := comparison.first_difference(pipeline):
            pipeline, difference = comparison.smallest(pipeline, difference)
            if pipeline not in found:
                found.append(pipeline)
                report(args.checkout, pipeline, difference)
        deadline = deadline or time.monotonic() + args.seconds  # The imports do not count.
    print(f"\nSeeds {args.seed} to {seed - 1}: {comparison.batches} batches, {len(found)} differ.")
    return len(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the root of the released checkout")
    parser.add_argument("seconds", type=float, nargs="?", default=30)
    parser.add_argument("seed", type=int, nargs="?", default=0, help="that of the first pipeline")
    parser.add_argument("--pipeline", type=json.loads, help="compare only this pipeline")
    parser.add_argument(
        "--force",
        type=json.loads,
        default={},
        help="""choices for every pipeline, such as '{"num_workers": 2}'""",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        help="a part of the answers not to compare, such as message or replay; may be repeated",
    )
    parser.add_argument("--most", type=int, default=3, help="stop after this many differences")
    args = parser.parse_args()
    with (
        contextlib.closing(Checkout(args.checkout)) as released,
        contextlib.closing(Checkout(TOOLS.parent)) as here,
    ):
        comparison = Comparison(released, here, args.ignore)
        if args.pipeline is None:
            return bool(search(comparison, args))
        if difference := comparison.first_difference(args.pipeline):
            report(args.checkout, *comparison.smallest(args.pipeline, difference))
            return True
        print("The pipeline gives the same in both.")
        return False


if __name__ == "__main__":
    sys.exit(main())
