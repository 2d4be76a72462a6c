"""Pipelines that draw random numbers in every place that can, and a record of what they deliver.

stored/draws/pipelines.jsonl holds the records that release 0.1.0 gave. A line names one choice from
each table below, and every two choices that go together occur in some line. Never change a line, or
what a choice does. After adding a choice, `python -m tests.compatibility.draws` adds lines for it.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import random
from pathlib import Path

import numpy as np

import batchkit as bk
from batchkit.sources import Arrow, Cached, Concat, Interleave, JsonLines, Mix, Streams, Subset
from batchkit.transforms import Cast, Filter, FlatMap, Rename

STORED = Path(__file__).with_name("stored") / "draws"
RECORDS = STORED / "pipelines.jsonl"
GLUONTS_LOADER = STORED / "gluonts-loader.json"
ROWS = 70  # More than one block for each of two ranks.
KINDS = ("random", "numpy", "torch", "rng", "spawn")


def global_draws():
    import torch

    # An odd number of normals leaves a spare one behind, which belongs to numpy's state.
    return {
        "random": random.getrandbits(30),
        "numpy": int(np.random.standard_normal() * 2**20),
        "torch": torch.randint(2**30, ()).item(),
    }


def own_draws():
    # numpy promises to keep the raw bits of a generator, though not its distributions.
    rng = bk.rng()
    if hasattr(rng, "spawn"):
        child = rng.spawn(1)[0].bit_generator
    else:  # This is what `spawn` does, from numpy 1.25 on.
        child = np.random.PCG64(rng.bit_generator._seed_seq.spawn(1)[0])
    return {"rng": rng.bit_generator.random_raw() >> 34, "spawn": child.random_raw() >> 34}


def draws():
    return {**global_draws(), **own_draws()}


def chance(one_in):
    return sum(draws().values()) % one_in == 0


def permuted(count):
    return random.Random(sum(global_draws().values())).sample(range(count), count)


class Drawing:
    def __init__(self, length=ROWS):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return {"id": row, "source": draws()}


class ManyAtOnce(Drawing):
    """With `bk.rng()`, the loader gives up on `__getitems__` after its first global draws."""

    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def __getitems__(self, rows):
        return [{"id": row, "many": self.draw()} for row in reversed(rows)][::-1]


class DrawsForEpoch(Drawing):
    drawn = None

    def set_epoch(self, epoch):
        self.drawn = global_draws()

    def __getitem__(self, row):
        return {"id": row, "set_epoch": self.drawn}


class DrawingStream:
    def __init__(self, length=ROWS):
        self.length = length

    def __iter__(self):
        opening = draws()
        return ({"id": row, "opening": opening, "source": draws()} for row in range(self.length))


class EpochStream:
    def set_epoch(self, epoch):
        self.drawn = global_draws()

    def __iter__(self):
        return ({"id": row, "set_epoch": self.drawn, "source": draws()} for row in range(ROWS))


class DrawingSampler:
    def __init__(self, length):
        self.length = length

    def set_epoch(self, epoch):
        self.order = permuted(self.length)

    def __len__(self):
        return self.length

    def __iter__(self):
        return (self.order[at] if at % 9 else permuted(self.length)[0] for at in range(self.length))


class DrawingBatches(DrawingSampler):
    def __len__(self):
        return -(-self.length // 9)

    def __iter__(self):
        rows = list(super().__iter__())
        return (rows[at : at + 9] for at in range(0, self.length, 9))


def mapped(sample):
    return {**sample, "map": draws()}


def kept(sample):
    return not chance(4)


def multiplied(sample):
    for _ in range(sum(draws().values()) % 3):
        yield {**sample, "flat": draws()}


def fragile(sample):
    if chance(9):
        raise ValueError("a bad row")
    return sample


def collated(values):
    return {"values": values, "collate": draws()}


def plain_rows():
    return [{"id": row} for row in range(ROWS)]


def torch_stream():
    import torch

    class TorchStream(DrawingStream, torch.utils.data.IterableDataset):
        pass

    return TorchStream()


def hugging_face():
    import datasets

    return datasets.Dataset.from_list(plain_rows())


def windows():
    records = [{"start": "2031-01-01", "target": np.arange(n) + 100 * n} for n in (36, 38)]
    return bk.timeseries.Windows(bk.timeseries.Series.from_records(records, "D"), 3, 2)


def packed():
    sequences = [list(range(100 * row, 100 * row + row * 7 % 11 + 1)) for row in range(ROWS)]
    return bk.text.Packed([{"id": ids} for ids in sequences], 6, field="id", too_long="split")


def gluonts_transform():
    from gluonts import transform

    from batchkit.integrations.gluonts import Transform

    class Sampled(transform.FlatMapTransformation):
        """Its sampler keeps a running mean, so the loader primes it."""

        def __init__(self):
            super().__init__()
            self.sampler = transform.ExpectedNumInstanceSampler(num_instances=1)

        def flatmap_transform(self, data, is_train):
            for point in self.sampler(np.zeros(20 + sum(draws().values()) % 200)):
                yield {**data, "point": int(point)}

    return Transform(Sampled() + transform.AdhocTransform(mapped))


def torch_sampler(length, seed=None):
    import torch

    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return {"sampler": torch.utils.data.RandomSampler(range(length), generator=generator)}


SOURCES = {
    "list": plain_rows,
    "columns": lambda: {"id": np.arange(ROWS)},
    "getitem": Drawing,
    "getitems": lambda: ManyAtOnce(global_draws),
    "getitems-rng": lambda: ManyAtOnce(draws),
    "set-epoch": DrawsForEpoch,
    "concat": lambda: Concat([Drawing(20), Subset(Drawing(150), range(1, 150, 3))]),
    "subset": lambda: Subset(ManyAtOnce(global_draws), range(ROWS - 1, 1, -1)),
    "mix": lambda: Mix([Drawing(30), Drawing(9)], [3, 1], length=ROWS),
    "cached": lambda: Cached(Drawing(), mapped),
    "cached-stream": lambda: Cached(DrawingStream(), FlatMap(multiplied)),
    "json-lines": lambda: JsonLines(STORED / "rows.jsonl"),
    "parquet": lambda: Arrow(STORED / "rows.parquet"),
    "hugging-face": hugging_face,
    "windows": windows,
    "packed": packed,
    "stream": DrawingStream,
    "stream-set-epoch": EpochStream,
    "torch-stream": torch_stream,
    "interleave": lambda: Interleave([DrawingStream(), lambda: DrawingStream(7)]),
    "interleave-at-once": lambda: Interleave(map(DrawingStream, (5, 40, 0, 25)), at_once=2),
    "streams": lambda: Streams(
        map(DrawingStream, (40, 35, 30, 33, 37, 29, 5)), lanes=3, shuffle=True
    ),
}
TRANSFORMS = {
    "none": lambda: None,
    "map": lambda: mapped,
    "filter": lambda: Filter(kept),
    "flat-map": lambda: FlatMap(multiplied),
    "chain": lambda: (
        Filter(kept) + mapped + Rename(map="first") + Cast({"first.rng": "i4"}) + mapped
    ),
    "gluonts": gluonts_transform,
}
ORDERS = {
    "in-turn": lambda source: {},
    "shuffle": lambda source: {"shuffle": True},
    "sampler": lambda source: {"sampler": DrawingSampler(len(source))},
    "torch-sampler": lambda source: torch_sampler(len(source)),
    "torch-generator": lambda source: torch_sampler(len(source), seed=3),
    "batch-sampler": lambda source: {"batch_sampler": DrawingBatches(len(source))},
    "by-length": lambda source: {
        "batch_sampler": bk.ByLength(np.arange(len(source)) % 11 + 1, max_tokens=60)
    },
}
WINDOWS = {"none": None, "short": 7, "long": 45}
SHARDS = {"none": None, "second-of-two": (1, 2), "last-of-three": (2, 3)}
COLLATIONS = ("default", "collate-fn", "rule")
ENDS = {
    "short": {},
    "pad-last": {"pad_last": True},
    "drop-last": {"drop_last": True},
    "cycled": {"batches_per_epoch": 5},
}
ERRORS = ("none", "skipped")
CHOICES = {
    "source": SOURCES,
    "transform": TRANSFORMS,
    "order": ORDERS,
    "window": WINDOWS,
    "shard": SHARDS,
    "collation": COLLATIONS,
    "end": ENDS,
    "errors": ERRORS,
}
Pipeline = collections.namedtuple("Pipeline", CHOICES)


def make_loader(pipeline, batch_size=9, **more):
    import torch  # noqa: F401  A loader seeds torch another way if a task is the first to import it.

    source, transform = SOURCES[pipeline.source](), TRANSFORMS[pipeline.transform]()
    counted = source["id"] if isinstance(source, dict) else source
    options = {**ORDERS[pipeline.order](counted), **ENDS[pipeline.end], **more}
    if "batch_sampler" not in options:
        options["batch_size"] = batch_size
    if pipeline.errors == "skipped":
        options["max_errors"] = 1000
        transform = fragile if transform is None else bk.transforms.Map(fragile) + transform
    if pipeline.collation == "collate-fn":
        options["collate_fn"] = collated
    elif pipeline.collation == "rule":
        options["fields"] = {"past_target" if pipeline.source == "windows" else "id": collated}
    if shard := SHARDS[pipeline.shard]:
        in_batches = pipeline.window == "none" and pipeline.transform in ("none", "map")
        even = pipeline.end == "cycled" or (in_batches and hasattr(counted, "__len__"))
        options["shard"] = bk.Shard(*shard, even=even)
    window = WINDOWS[pipeline.window]
    return bk.Loader(
        source, seed=11, transform=transform, shuffle_window=window, backend="numpy", **options
    )


def as_recorded(features):
    """Time features whose last column, a logarithm, is rounded as it was for the records.

    Its last bit depends on the processor. The records have the nearest float but for two numbers.
    """
    numbers = np.rint(10 ** features[..., -1].astype(np.float64))
    ages = np.select(
        [numbers == 3, numbers == 28], [0.4771212339401245, 1.4471580982208252], np.log10(numbers)
    )
    assert np.allclose(ages, features[..., -1], rtol=1e-6, atol=0)
    return np.concatenate([features[..., :-1], ages[..., None].astype(features.dtype)], -1)


def leaves(tree, path=()):
    if isinstance(tree, (dict, list, tuple)):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(part, (*path, key))
    elif isinstance(tree, (np.ndarray, np.generic)):
        tree = as_recorded(tree) if str(path[-1]).endswith("time_feat") else tree
        yield path, (tree.dtype.str, tree.tolist())
    else:
        yield path, tree


def digests(batches):
    """One digest for each kind of draw, so that a failure names it, and one for all else."""
    parts = collections.defaultdict(list)
    for batch in batches:
        parts["rows"].append(
            (batch.indices.tolist(), batch.valid.tolist(), batch.epoch, batch.step)
        )
        for path, value in leaves(batch):
            parts[path[-1] if path[-1] in KINDS else "rows"].append((path, value))
    return {kind: hashlib.sha256(repr(parts[kind]).encode()).hexdigest()[:8] for kind in parts}


def two_epochs(loader):
    """The digests of two epochs, the rows skipped, and the state after the second's first step."""
    batches = list(loader)
    skipped, second = list(loader.skipped), iter(loader)
    batches.append(next(second))
    state = loader.state_dict()
    return digests([*batches, *second]), skipped, state


def resumed(loader, state):
    loader.load_state_dict(state)
    return digests(loader)


def record(pipeline):
    delivered, skipped, state = two_epochs(make_loader(pipeline))
    return {
        "pipeline": pipeline._asdict(),
        "delivered": delivered,
        "skipped": skipped,
        "state": state,
        "resumed": resumed(make_loader(pipeline), state),
        "resized": resumed(make_loader(pipeline, batch_size=13), state),
        "replayed": digests([make_loader(pipeline).replay(1, 0)]),
    }


def stored_records():
    return [json.loads(line) for line in RECORDS.read_text().splitlines()]


def gluonts_loader_record():
    """gluonts' interface fills a cache, and calls `stack_fn`, under seeds of their own."""
    import torch  # noqa: F401
    from gluonts import itertools as gluonts_itertools
    from gluonts import transform

    from batchkit.integrations.gluonts import TrainDataLoader

    class Entries:
        def __iter__(self):
            return ({"id": row, "source": global_draws()} for row in range(ROWS))

    loader = TrainDataLoader(
        gluonts_itertools.Cyclic(gluonts_itertools.Cached(Entries())),
        transform=transform.AdhocTransform(mapped),
        batch_size=9,
        stack_fn=lambda entries: {"values": entries, "stack": global_draws()},
        num_batches_per_epoch=5,
        shuffle_buffer_length=7,
        seed=11,
    )
    return digests([*loader, *loader])


def _pairs(pipeline):
    """The pairs of choices to cover. The long list of sources is not paired with the orders."""
    pairs = itertools.combinations(pipeline._asdict().items(), 2)
    return {pair for pair in pairs if (pair[0][0], pair[1][0]) != ("source", "order")}


def _goes_together(pipeline):
    is_stream = pipeline.source.startswith(("stream", "torch-stream", "interleave"))
    if pipeline.order in ("batch-sampler", "by-length"):
        in_blocks = pipeline.window != "none" or pipeline.transform not in ("none", "map")
        return not (is_stream or in_blocks or pipeline.end in ("pad-last", "drop-last"))
    return not is_stream or pipeline.order == "in-turn"


def write_missing():
    if not GLUONTS_LOADER.exists():
        GLUONTS_LOADER.write_text(json.dumps(gluonts_loader_record()) + "\n")
    covered = set().union(*(_pairs(Pipeline(**each["pipeline"])) for each in stored_records()))
    draw = random.Random(0)
    tried = (Pipeline(*(draw.choice(list(c)) for c in CHOICES.values())) for _ in range(12_000))
    candidates = {pipeline: _pairs(pipeline) for pipeline in tried if _goes_together(pipeline)}
    while candidates:
        best = max(candidates, key=lambda pipeline: len(candidates[pipeline] - covered))
        pairs = candidates.pop(best)
        if pairs <= covered:
            return
        # The loader refuses a few more, such as a Mix with a length that is cycled.
        with contextlib.suppress(ValueError), RECORDS.open("a") as file:
            file.write(json.dumps(record(best)) + "\n")
            covered |= pairs


if __name__ == "__main__":
    # Under this name, the classes have the fingerprints that they have in the tests.
    from tests.compatibility import draws as module

    module.write_missing()
