"""forget_mult, forward and backward, against the ways to write it in a framework."""

import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..fresh import Fresh
from ..race import Pace
from ..report import Report, cores
from ..same_data import DifferentData
from . import Options

# Each shape, and how many times as fast as the torch loop batchkit is to be on it.
GOALS = {(512, 16, 64): 10, (256, 32, 256): 4}

Shape = tuple[int, int, int]
# Gives h, and the gradients of f and x.
Step = Callable[[], Any]


def arrays(shape: Shape) -> list[np.ndarray]:
    """f, x and the gradient of h."""
    return list(np.random.default_rng(0).random((3, *shape), np.float32))


def check(name: str, found: Any, f: np.ndarray, x: np.ndarray, dh: np.ndarray) -> None:
    h, total = np.zeros((len(f) + 1, *f.shape[1:]), f.dtype), dh.copy()
    for t in range(len(f)):
        h[t + 1] = f[t] * x[t] + (1 - f[t]) * h[t]
    for t in reversed(range(len(f) - 1)):
        total[t] += (1 - f[t + 1]) * total[t + 1]
    for one, wanted in zip(found, [h[1:], total * (x - h[:-1]), total * f], strict=True):
        if not np.allclose(np.asarray(one), wanted, 1e-4, 1e-4):
            raise DifferentData(f"{name} did not give the values and gradients of the recurrence")


def in_torch(f: Any, x: Any, dh: Any, *, ours: bool, threads: int | None = None) -> Step:
    import torch

    from batchkit.ops import forget_mult

    def loop(f: Any, x: Any) -> Any:
        # At its best: one fused operation a step, and unbind, since the gradient of each f[t]
        # would be as large as f.
        states = [x.new_zeros(x.shape[1:])]
        for gate, value in zip(f.unbind(), x.unbind()):
            states.append(torch.lerp(states[-1], value, gate))
        return torch.stack(states[1:])

    f, x, dh = (
        torch.tensor(f, requires_grad=True),
        torch.tensor(x, requires_grad=True),
        torch.tensor(dh),
    )

    def step() -> Any:
        torch.set_num_threads(threads or cores())
        h = forget_mult(f, x) if ours else loop(f, x)
        return h.detach(), *torch.autograd.grad(h, (f, x), dh)

    return step


def in_jax(f: Any, x: Any, dh: Any, *, ours: bool, unroll: int = 1) -> Step:
    import jax

    from batchkit.ops import forget_mult

    def scan(f: Any, x: Any) -> Any:
        def advance(h: Any, gate_and_value: Any) -> Any:
            gate, value = gate_and_value
            return (gate * value + (1 - gate) * h,) * 2

        return jax.lax.scan(advance, jax.numpy.zeros_like(x[0]), (f, x), unroll=unroll)[1]

    @jax.jit
    def both(f: Any, x: Any, dh: Any) -> Any:
        h, back = jax.vjp(forget_mult if ours else scan, f, x)
        return h, *back(dh)

    inputs = jax.device_put((f, x, dh))
    return lambda: jax.block_until_ready(both(*inputs))


def add(f: Any, x: Any, dh: Any) -> Step:
    return partial(np.add, f, x, out=dh)


class Entry(NamedTuple):
    name: str
    needs: str
    # The fastest of these counts.
    settings: list[dict[str, Any]]
    make: Callable[..., Step]


OURS = Entry("forget_mult, torch", "torch", [{}], partial(in_torch, ours=True))
LOOP = Entry("torch step loop", "torch", [{}, {"threads": 1}], partial(in_torch, ours=False))
OURS_JIT = Entry("forget_mult, jax.jit", "jax", [{}], partial(in_jax, ours=True))
SCAN = Entry(
    "jax.lax.scan, jitted", "jax", [{"unroll": 1}, {"unroll": 4}], partial(in_jax, ours=False)
)
ADD = Entry("np.add", "numpy", [{}], add)
ENTRIES = [
    OURS,
    OURS._replace(name="forget_mult, torch, one thread", settings=[{"threads": 1}]),
    OURS_JIT,
    LOOP,
    SCAN,
    ADD,
]


def _seconds(step: Step, seconds: float) -> float:
    step()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        step()
        count += 1
    return elapsed / count


def _rounds(entry: Entry, pace: Pace) -> Generator[Any, None, None]:
    importlib.import_module(entry.needs)
    yield None
    for shape in GOALS:
        inputs = arrays(shape)
        steps = [entry.make(*inputs, **settings) for settings in entry.settings]
        for step in steps:
            if entry.make is not add:
                check(entry.name, step(), *inputs)
            _seconds(step, pace.warm_up)
        yield None
        for _ in range(pace.rounds):
            yield [_seconds(step, pace.seconds) for step in steps]


def run(report: Report, options: Options) -> None:
    report.text("## forget_mult")
    report.text(
        "Forward plus backward, in float32. np.add, on one thread and into memory that it has, is "
        "the limit: it goes through three arrays, and the two passes must go through nine."
    )
    # A step takes milliseconds, so more and shorter rounds even out more noise in the same time.
    pace = replace(
        options.pace, rounds=2 * options.pace.rounds - 1, seconds=options.pace.seconds / 3
    )
    entries = [entry for entry in ENTRIES if importlib.util.find_spec(entry.needs)]
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Fresh(e.name, _rounds, e, pace))) for e in entries]
        for each in runs:
            next(each)
        for shape, goal in GOALS.items():
            for each in runs:
                next(each)
            rounds = [[next(each) for each in runs] for _ in range(pace.rounds)]
            best = {
                entry.name: min(
                    zip(zip(*own), entry.settings), key=lambda t: statistics.median(t[0])
                )
                for entry, own in zip(entries, zip(*rounds))
            }
            _report(report, shape, goal, best)


def _report(report: Report, shape: Shape, goal: float, best: dict[str, Any]) -> None:
    median = {name: statistics.median(times) for name, (times, _) in best.items()}
    rows = [
        [
            name,
            ", ".join(f"{key}={value}" for key, value in settings.items()),
            f"{1000 * median[name]:.2f}",
            f"{1000 * min(times):.2f} to {1000 * max(times):.2f}",
            f"{median[name] / median[ADD.name]:.1f}x",
        ]
        for name, (times, settings) in best.items()
    ]
    report.text(f"### (time, batch, hidden) = {shape}")
    report.table(["", "settings", "ms", "range", "time / np.add"], rows)
    for ours, peer, least in ((OURS, LOOP, goal), (OURS, SCAN, 1), (OURS_JIT, SCAN, 1)):
        what = f"{shape}: {ours.name} / {peer.name}"
        ran = ours.name in median and peer.name in median
        report.ratio(what, least, median[peer.name] / median[ours.name] if ran else None)
