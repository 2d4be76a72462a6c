"""What a loader prints: its pipeline, from the source to the backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Sized
from typing import Any

from batchkit._core._kernels import absent_kernels
from batchkit.backends._batcher import Batcher

from ._runner import Runner


def describe(name: str, runner: Runner, backend: Batcher | None, device: Any) -> str:
    """It reads no row, and leaves out what is at its default."""
    settings, pipeline = runner.settings, runner.pipeline

    def given(*names: str) -> list[str]:
        values = {name: getattr(settings, name) for name in names}
        return [f"{k}={_short(v)}" for k, v in values.items() if v is not None and v is not False]

    order = given("shuffle", "sampler", "batch_sampler", "shuffle_window") or ["in turn"]
    size = given("batch_size") if settings.batch_sampler is None else []
    skips = given("max_errors") if settings.max_errors else []
    functions = {"collate_fn": pipeline.collate_fn, "batch_transform": pipeline.batch_transform}
    stages = {
        "source": [_source(runner)],
        "order": [*order, *given("seed", "shard")],
        "transform": [" + ".join(map(repr, pipeline.ops))] * bool(pipeline.ops) + skips,
        "batches": size + given("drop_last", "pad_last", "batches_per_epoch", "index_field"),
        "fields": [f"{path!r}: {_short(rule)}" for path, rule in pipeline.rules.items()],
        **{label: [_short(function)] for label, function in functions.items() if function},
        "workers": given("num_workers", "pool", "prefetch_factor", "timeout"),
        "backend": [backend.name if backend else "the one in force"]
        + [f"device={device!r}"] * (device is not None),
        "kernels": [absence] if (absence := absent_kernels()) else [],
    }
    width = max(map(len, stages))
    lines = [f"  {label:{width}}  {', '.join(parts)}" for label, parts in stages.items() if parts]
    return "\n".join([name, *lines])


def _source(runner: Runner) -> str:
    dataset, source = runner.dataset, runner.route.source
    if _is_ours(dataset):
        return repr(dataset)
    rows = f"{len(source):,} rows" if isinstance(source, Sized) else "a stream"
    return f"{type(dataset).__name__}, {rows}"


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("batchkit.")


def _short(value: Any) -> str:
    if _is_ours(value) and dataclasses.is_dataclass(value):
        fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
        chosen = [f"{f.name}={_short(part)}" for f, part in fields if part is not f.default]
        return f"{type(value).__name__}({', '.join(chosen)})"
    if _is_ours(value) or isinstance(value, (int, float, str)):
        return repr(value)
    if isinstance(value, tuple) and len(value) <= 4:
        return repr(value)
    return str(getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__))
