"""The loader that a pipeline describes, with its transforms, rules and order."""

import functools
import random

import numpy as np

import batchkit as bk
from batchkit.transforms import Cast, Filter, FlatMap, Map, Rename, Select

from . import samples, sources


def _with(sample, name, value):
    if isinstance(sample, dict):
        return {**sample, name: value}
    return (*sample, value) if type(sample) is tuple else (sample, value)


def identity(sample):
    return sample


def draw(sample):
    rng = bk.rng()
    return _with(sample, "draw", [rng.random(), rng.integers(9), rng.spawn(1)[0].normal()])


def draw_globals(sample):
    import torch

    return _with(sample, "globals", [random.random(), np.random.normal(), torch.rand(()).item()])


def in_place(sample):
    if isinstance(sample, (dict, tuple)):
        for part in sample.values() if isinstance(sample, dict) else sample:
            in_place(part)
    elif isinstance(sample, list):
        sample.reverse()
    elif isinstance(sample, np.ndarray) and sample.dtype.kind in "iuf" and sample.flags.writeable:
        sample += 1
    return sample


def flip(sample):
    if type(sample) is dict:
        return {name: flip(part) for name, part in sample.items()}
    return sample[::-1] if isinstance(sample, np.ndarray) and sample.ndim else sample


def fail(sample):
    if bk.rng().random() < 0.05:
        raise KeyError("bad luck")
    return sample


def most(sample):
    return bk.rng().random() < 0.8


def few(sample):
    return bk.rng().random() < 0.04


def copies(sample):
    return [sample] * bk.rng().integers(4)


def refill(sample):
    buffer = np.zeros(2)
    for _ in range(2):
        buffer += 1
        yield _with(sample, "buffer", buffer)


def listed(values):
    return {"values": values, "count": np.array(len(values))}


def listed_and_drawn(values):
    return draw(listed(values))


def listed_with_globals(values):
    return draw_globals(listed(values))


def batchified(values):
    return bk.batchify([in_place(value) for value in values], "numpy")


ONE_TO_ONE = {
    "identity": lambda path: Map(identity),
    "draw": lambda path: Map(draw),
    "draw-globals": lambda path: Map(draw_globals),
    "in-place": lambda path: Map(in_place),
    "flip": lambda path: Map(flip),
    "fail": lambda path: Map(fail),
}
OF_FIELDS = {
    "select": lambda path: Select(path(0)),
    "select-two": lambda path: Select(path(1), path(0)),
    "rename": lambda path: Rename({path(1): "renamed"}),
    **{
        f"cast-{dtype}": lambda path, dtype=dtype: Cast({path(0): dtype})
        for dtype in ("float32", "float64", "int64", "uint8")
    },
}
ONE_TO_MANY = {
    "filter": lambda path: Filter(most),
    "filter-few": lambda path: Filter(few),
    "flat-map": lambda path: FlatMap(copies),
    "flat-map-refilling": lambda path: FlatMap(refill),
}
TRANSFORMS = {**ONE_TO_ONE, **OF_FIELDS, **ONE_TO_MANY}
FUNCTIONS = {
    "listed": listed,
    "drawn": listed_and_drawn,
    "globals": listed_with_globals,
    "batchified": batchified,
}
FOR_RAGGED = {
    "pad": bk.Pad(),
    "pad-mask": bk.Pad(1, mask="mask", lengths="lengths"),
    "pad-left": bk.Pad(-1, side="left", multiple_of=4),
    "pad-cut": bk.Pad(length=3, truncate=True, lengths="kept"),
    "pad-cut-left": bk.Pad(length=2, truncate=True, side="left"),
    "pad-fixed": bk.Pad(length=5),
    "pad-time-major": bk.Pad(time_major=True, mask="steps"),
    "pad-float32": bk.Pad(0.5, dtype="float32"),
    "pad-int16": bk.Pad(dtype="int16"),
    "ragged": bk.Ragged(offsets="offsets"),
    "keep": bk.Keep(),
}
RULES = {
    **FOR_RAGGED,
    "stack": bk.Stack(),
    "stack-float32": bk.Stack("float32"),
    "stack-uint8": bk.Stack("uint8"),
    "drop": bk.Drop(),
    **FUNCTIONS,
}


class Sampler:
    epoch = 0

    def __init__(self, count):
        self.count = count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).choices(range(self.count), k=self.count))


def _torch_sampler(count, size):
    import torch

    generator = torch.Generator().manual_seed(1)
    return {"sampler": torch.utils.data.RandomSampler(range(count), generator=generator)}


def _lengths(count):
    return np.arange(count) * 7 % 11 + 1


OF_ROWS = {
    "shuffle": lambda count, size: {"shuffle": True},
    "sampler": lambda count, size: {"sampler": range(count - 1, 0, -2)},
    "sampler-of-epoch": lambda count, size: {"sampler": Sampler(count)},
    "sampler-too-far": lambda count, size: {"sampler": range(1, count + 1)},
    "torch-sampler": _torch_sampler,
}
OF_BATCHES = {
    "batch-sampler": lambda count, size: {
        "batch_sampler": [list(range(count))[at::5] for at in range(min(count, 5))]
    },
    "by-length": lambda count, size: {
        "batch_sampler": bk.ByLength(_lengths(count), batch_size=size)
    },
    "by-tokens": lambda count, size: {"batch_sampler": bk.ByLength(_lengths(count), max_tokens=90)},
}
AS_THEY_ARE = (
    "seed", "shuffle_window", "drop_last", "pad_last", "batches_per_epoch", "index_field",
    "max_errors", "num_workers", "prefetch_factor",
)  # fmt: skip


def _sample(pipeline, row):
    if row in pipeline.get("bad_rows", ()):
        raise sources.BadRow(f"row {row} is bad")
    sample = samples.sample(pipeline.get("fields", ["int"]), pipeline.get("holder", "dict"), row)
    # Other sources make their samples outside the loader, where nothing seeds the draws.
    in_loader = pipeline.get("source") in {**sources.IN_CODE, **sources.STREAMS}
    if in_loader and "source_draws" in pipeline and pipeline.get("combined") != "concat-with-list":
        return {"own": draw, "globals": draw_globals}[pipeline["source_draws"]](sample)
    return sample


def loader(pipeline):
    get, count = pipeline.get, pipeline.get("rows", 5)
    path = functools.partial(samples.path, get("holder", "dict"))
    make = functools.partial(_sample, pipeline)
    source = sources.source(get("source", "list"), get("combined"), get("layout"), make, count)

    options = {name: pipeline[name] for name in AS_THEY_ARE if name in pipeline}
    if get("order") not in OF_BATCHES:
        options["batch_size"] = get("batch_size", 4)
    if "order" in pipeline:
        count = count if isinstance(source, dict) else len(source)
        options |= {**OF_ROWS, **OF_BATCHES}[get("order")](count, get("batch_size", 4))
    if steps := [TRANSFORMS[name](path) for name in get("transforms", ())]:
        options["transform"] = sum(steps[1:], steps[0])
    if rules := {path(at): RULES[name] for at, name in enumerate(get("rules", ())) if name}:
        options["fields"] = rules
    if "collate_fn" in pipeline:
        options["collate_fn"] = FUNCTIONS[get("collate_fn")]
    if "shard" in pipeline:
        options["shard"] = bk.Shard(*get("shard"))
    if get("threads"):
        options["pool"] = bk.Threads()
    return bk.Loader(source, backend=get("backend", "numpy"), **options)
