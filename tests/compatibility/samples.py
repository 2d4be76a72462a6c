"""What the files in stored/ hold. All of it is made up.

Every later version must open those files, so never change one, nor its entry here. For a new kind
of value or state, add an entry; `python -m tests.compatibility.samples` writes only what is
missing. A new version of a format gets a new folder beside version-1.
"""

import datetime as dt
import decimal
import fractions
import gzip
import itertools
import json
import shutil
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import msgpack
import numpy as np

import batchkit as bk
from batchkit.sources import (
    Arrow,
    Cached,
    Concat,
    Folder,
    Interleave,
    JsonLines,
    Mix,
    Streams,
    Subset,
    Tar,
    Tokens,
)
from batchkit.transforms import Filter, FlatMap
from tests.shards import tar_bytes
from tests.support import Rows, Stream, everything

STORED = Path(__file__).with_name("stored") / "version-1"


class Ratio(fractions.Fraction):
    """A registered type."""


bk.serde.register(Ratio, "stored ratio", Ratio.as_integer_ratio, lambda pair: Ratio(*pair))


def python_values():
    berlin, odd = ZoneInfo("Europe/Berlin"), dt.timezone(dt.timedelta(hours=-3, minutes=-30))
    return {
        "plain": [
            None,
            True,
            False,
            -(2**63),
            2**64 - 1,
            0.1109,
            -0.0,
            "é😀",
            b"\0\xff",
            {"k": []},
        ],
        "not finite": [float("inf"), float("nan")],
        "extensions": [msgpack.Timestamp(1_900_000_000, 7), msgpack.ExtType(5, b"theirs")],
        "dict": {1: "one", (2, 3): None, b"k": 0.5},
        "tuple": (1, (), ("a", [2])),
        "set": {1, 2, 3},
        "frozenset": frozenset({4}),
        "int": [2**80, -(2**64)],
        "str": "a\ud800",
        "complex": 1.5 - 2j,
        "bytearray": bytearray(b"abc"),
        "decimal": decimal.Decimal("-1.10"),
        "uuid": uuid.UUID(int=0x0123456789ABCDEF),
        "path": Path("some/where.txt"),
        "date": dt.date(2031, 2, 3),
        "time": [dt.time(4, 5, 6, 7), dt.time(4, tzinfo=odd)],
        "datetime": [
            dt.datetime(2031, 2, 3, 4, 5, 6, 7),
            dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=berlin),
            dt.datetime(2031, 2, 3, tzinfo=odd),
        ],
        "timedelta": dt.timedelta(-1, 2, 3),
        "registered": Ratio(1, 3),
    }


def numpy_values():
    inner = np.dtype([("a", "<i2"), ("b", "<f4", (2,))], align=True)
    codes = "? i1 u1 <i2 <u2 <i4 <u4 <i8 <u8 <f2 <f4 <f8 <c8 <c16 >i4 >f8 <M8[ns] <m8[2D] S3 <U3"
    return {
        **{code: np.arange(6).astype(code).reshape(2, 3) for code in codes.split()},
        "void": np.array([b"ab", b"cd"], "V2"),
        "no axes": np.array(7, "i2"),
        "empty": np.zeros((0, 3), "f4"),
        "records": np.array([(1, (2, [3, 4]))], [("id", "u1"), ("inner", inner)]),
        "objects": np.array([[None, "a"], [1, 2.5]], object),
        "scalar": [np.float32(0.5), np.uint64(2**64 - 1), np.True_, np.datetime64("2031-02-03")],
        "np.str": np.str_("é"),
        "np.bytes": np.bytes_(b"b"),
    }


def batch_values():
    def last(rows):
        loader = bk.Loader(rows, 3, pad_last=True)
        loader.set_epoch(4)
        return list(loader)[-1]

    return {
        "dict": last([{"x": np.float32(i / 2), "name": f"row {i}"} for i in range(5)]),
        "tuple": last([(i, [i, -i]) for i in range(5)]),
        "without rows": bk.Batch(x=np.arange(2)),
    }


def pandas_values():
    import pandas as pd

    stamp = pd.Timestamp("2031-02-03 04:05:06.000000007")
    return {
        "periods": [
            pd.Period("2031-02-03 04:00", f) for f in ("15min", "h", "W-TUE", "M", "Q-NOV")
        ],
        "stamps": [stamp, stamp.tz_localize(ZoneInfo("Asia/Tokyo")), stamp.floor("s").as_unit("s")],
        "span": pd.Timedelta(5, "ns"),
        "interval": pd.Interval(1, 3, "left"),
        "missing": [pd.NaT, pd.NA],
    }


def ml_dtypes_values():
    import ml_dtypes

    names = ("bfloat16", "float8_e4m3fn")
    return {name: np.array([0.5, -3], getattr(ml_dtypes, name)) for name in names}


def numpy_2_values():
    return {"strings": np.array([["a", "é" * 40]], "T")}


VALUES = {
    "python": python_values,
    "numpy": numpy_values,
    "batches": batch_values,
    "pandas": pandas_values,
    "ml_dtypes": ml_dtypes_values,
    "numpy-2": numpy_2_values,
}


def drawn(sample):
    # numpy promises to keep the raw bits of a generator, though not its distributions.
    return {"sample": sample, "draw": int(bk.rng().bit_generator.random_raw()) % 1000}


def twice(sample):
    return [drawn(sample), drawn(-sample)]


LENGTHS = [row * 7 % 11 + 1 for row in range(30)]
SEQUENCES = [list(range(100 * row, 100 * row + length)) for row, length in enumerate(LENGTHS)]
PADDED = {"batch_size": 1, "fields": {"sample": bk.Pad(-1)}}
SHUFFLED = {"shuffle": True}
ONE_BY_ONE = {**SHUFFLED, "batch_size": 1}
CYCLED = {"batches_per_epoch": 4}
BY_FILE = {"shuffle": bk.ByFile(6, lanes=3)}
SECOND_RANK = {"shard": bk.Shard(1, 3)}


def windows(**options):
    records = [{"start": "2031-01-01", "target": np.arange(n) + 100 * n} for n in (12, 15)]
    return bk.timeseries.Windows(bk.timeseries.Series.from_records(records, "D"), 3, 2, **options)


def by_series():
    source = windows()
    sampler = source.sampler(17, [1, 3])
    return source, {"sampler": sampler, "transform": lambda w: drawn(w["past_target"])}


def in_files():
    """Fourteen pieces, of one to five rows."""
    lines = JsonLines(STORED / "rows.jsonl")
    return Concat([Subset(lines, range(row, min(row + 5, 14))) for row in range(14)])


def by_length(**limit):
    return {**PADDED, "batch_sampler": bk.ByLength(LENGTHS, **limit)}


def by_seconds(shuffle=False, **limit):
    sampler = bk.ByLength([length / 4 for length in LENGTHS * 4], together=3, **limit)
    options = {"batch_size": 1, "batch_sampler": sampler, "drop_last": True, "shuffle": shuffle}
    return Concat([in_files()] * 2), {**options, **SECOND_RANK}


def varied_streams():
    """A state holds checksums of rows, so these have each kind of value that counts in one."""

    def row(n):
        arrays = {"small": np.arange(2, dtype="u1") + n, "scalar": np.float32(n)}
        return {"n": n, "half": n / 2, "text": "é" * n, "pair": (n, [n] * 17), **arrays}

    return [[row(n) for n in range(first, first + 4)] for first in (0, 4, 8)]


def table():
    import pyarrow as pa

    def row(n):
        when = dt.datetime(2031, 1, n + 1, tzinfo=dt.timezone.utc)
        return {"n": n, "text": "é" * n or None, "at": when, "parts": [{"x": n / 2}] * n}

    return pa.Table.from_pylist(list(map(row, range(5))))


def hugging_face():
    import datasets

    return datasets.Dataset(table()).select([3, 1, 4, 0])


def parts():
    return [range(9), range(100, 105)]


def changed(mix):
    later = mix.then(13, [1, 1, 2], add={2: range(200, 204)}, exclude={0: [2, 3]})
    return later.then(25, [1, 0, 1], exclude={2: [0]})


# Each gives a source and a loader's options. Every kind of source has its own fingerprint.
LOADERS = {
    "in-turn": lambda: (range(19), {}),
    "shuffled": lambda: ([{"id": row} for row in range(19)], SHUFFLED),
    "sharded": lambda: (Rows(37), {**SHUFFLED, **SECOND_RANK, "pad_last": True}),
    "cycled": lambda: (range(7), {**SHUFFLED, **CYCLED}),
    "resized": lambda: (range(29), SHUFFLED),
    "sampler": lambda: (range(19), {"sampler": range(18, 2, -1)}),
    "batch-sampler": lambda: (
        range(9),
        {"batch_size": 1, "batch_sampler": [[1], [5, 2], [0, 3, 4], [8, 7]]},
    ),
    "by-length": lambda: (SEQUENCES, by_length(batch_size=4)),
    "by-length-tokens": lambda: (SEQUENCES, {**by_length(max_tokens=20), **SECOND_RANK}),
    "by-length-cycled": lambda: (SEQUENCES, {**by_length(max_tokens=40), **CYCLED}),
    "packed": lambda: (bk.text.Packed(SEQUENCES, 10, field=None, too_long="split"), SHUFFLED),
    "mix": lambda: (Mix(parts(), [0.7, 0.3]), SHUFFLED),
    "mix-with-length": lambda: (Mix(parts(), [2, 1], length=11), SHUFFLED),
    "mix-shuffled": lambda: (Mix(parts(), [2, 1], shuffle=True, seed=3), {}),
    "mix-by-default": lambda: (Mix(parts(), [5, 2], length=11), {}),
    "mix-of-many": lambda: (
        Mix([range(n, 3 * n) for n in range(1, 21)], range(1, 21), length=11),
        {},
    ),
    "mix-changed": lambda: (changed(Mix(parts(), [2, 1], length=11)), {}),
    "mix-changed-carried": lambda: (Mix(parts(), [2, 1], length=11).then(22, [1, 3]), SHUFFLED),
    "mix-nested-cycled": lambda: (Mix([Mix(parts(), [1, 1]), range(-7, 0)], [2, 1]), CYCLED),
    "mix-shuffled-with-length": lambda: (Mix(parts(), [2, 1], length=11, shuffle=True), {}),
    "packed-truncated": lambda: (
        bk.text.Packed(SEQUENCES[:16], 9, field=None, too_long="truncate", segment_ids=None),
        SHUFFLED,
    ),
    "tokens-of-rows": lambda: (Tokens(SEQUENCES[:6], 4, eos=0, shift=True), SHUFFLED),
    "tokens-of-a-file": lambda: (Tokens(STORED / "tokens.npy", 4), SHUFFLED),
    "tar": lambda: (Tar(STORED / "remote/a.tgz"), ONE_BY_ONE),
    "arrow-columns": lambda: (Arrow(STORED / "remote/a.parquet", columns=["cls"]), ONE_BY_ONE),
    "folder": lambda: (
        Folder(STORED / "remote", "a.*"),
        {**ONE_BY_ONE, "transform": lambda row: drawn(len(row["data"]))},
    ),
    "windows-with-options": lambda: (
        windows(scale="mean", lags=[2], min_observed=1, time_features=False, holdout="2031-01-12"),
        {**SHUFFLED, "transform": lambda w: drawn(w["scale"])},
    ),
    "combined": lambda: (Concat([Subset(range(30), range(1, 30, 3)), Cached(range(6))]), SHUFFLED),
    "columns": lambda: ({"x": np.arange(19, dtype="f4"), "y": np.arange(19) % 3}, SHUFFLED),
    "dataset": lambda: (Rows(19, drawn), {**SHUFFLED, **CYCLED}),
    "carried": lambda: (range(7), {**SHUFFLED, **CYCLED}),
    "table": lambda: (table(), {**ONE_BY_ONE, "transform": lambda row: drawn(row["n"])}),
    "hugging-face": lambda: (hugging_face(), {**ONE_BY_ONE, "transform": lambda r: drawn(r["n"])}),
    "beyond-the-limit": lambda: (
        Subset(np.broadcast_to(np.arange(10**5, dtype="i8")[:, None], (10**5, 400)), range(9)),
        {**SHUFFLED, "transform": lambda row: drawn(row[0])},
    ),
    "json-lines": lambda: (JsonLines(STORED / "rows.jsonl"), SHUFFLED),
    "windows": lambda: (windows(), {**SHUFFLED, "transform": lambda w: drawn(w["past_target"])}),
    "by-series": by_series,
    "by-file": lambda: (in_files(), {**BY_FILE, **SECOND_RANK}),
    "by-file-mixed": lambda: (in_files(), {**BY_FILE, **SECOND_RANK}),
    "by-length-together": lambda: by_seconds(batch_size=7),
    "by-length-by-file": lambda: by_seconds(bk.ByFile(12, lanes=2), batch_size=3),
    "by-length-seconds-by-file": lambda: by_seconds(bk.ByFile(12, lanes=2), max_tokens=5.5),
    "by-file-cycled": lambda: (in_files(), {**BY_FILE, **CYCLED, "batch_size": 7}),
    "by-file-mix": lambda: (
        Mix([in_files(), [{"n": -1}, {"n": -2}]], [3, 1]),
        {**BY_FILE, **SECOND_RANK, "batch_size": 5},
    ),
    "by-file-mix-changed": lambda: (
        Mix([in_files(), [{"n": -1}, {"n": -2}]], [3, 1], length=40).then(45, exclude={0: [1, 9]}),
        {**BY_FILE, **SECOND_RANK, "batch_size": 5},
    ),
    "by-file-blocks": lambda: (in_files(), {**BY_FILE, "batch_size": 17, "shuffle_window": 5}),
    "retro": lambda: (
        bk.retrieval.RetroDataset(STORED / "retro-text"),
        {**SHUFFLED, "transform": lambda row: drawn(row["src"])},
    ),
    "blocks-stream": lambda: (Stream(range(70)), {"batch_size": 17}),
    "blocks-filter": lambda: (
        range(90),
        {**SHUFFLED, "batch_size": 13, "transform": Filter(lambda row: row % 3) + drawn},
    ),
    "blocks-window": lambda: (
        range(40),
        {"batch_size": 15, "shuffle_window": 27, "transform": FlatMap(twice)},
    ),
    "blocks-cycled": lambda: (Stream(range(23)), {**CYCLED, **SECOND_RANK, "shuffle_window": 5}),
    "blocks-interleave": lambda: (Interleave([range(40), range(100, 105)]), {"batch_size": 11}),
    "streams": lambda: (Streams(varied_streams(), lanes=2), {"transform": None}),
    "streams-window": lambda: (
        Streams([range(100 * n, 100 * n + 37) for n in range(4)], lanes=2, shuffle=True),
        {"batch_size": 41, "shuffle_window": 50, "transform": FlatMap(twice)},
    ),
    "streams-mixed": lambda: (
        Streams([[range(n, 20, 6) for n in range(6)], parts() * 3], lanes=6, weights=[3, 1]),
        {**CYCLED, **SECOND_RANK, "batch_size": 7},
    ),
}


VERSION_2 = {"by-series", "by-file", "by-file-cycled", "by-file-mix", "by-file-blocks"}
VERSION_2 |= {"streams", "streams-window", "streams-mixed"}
ONLY_VERSION_3 = {"dataset", "carried", "table", "hugging-face", "beyond-the-limit"}
ONLY_VERSION_3 |= {"by-file-mixed", "by-length-together", "by-length-by-file"}
ONLY_VERSION_3 |= {"by-length-seconds-by-file"}
ONLY_VERSION_3 |= {"mix-by-default", "mix-of-many", "mix-nested-cycled"}
ONLY_VERSION_3 |= {kind for kind in LOADERS if "mix-changed" in kind}


def state_files(kind):
    """Relative to STORED."""
    return [*([] if kind in ONLY_VERSION_3 else [first_state_file(kind)]), newest_state_file(kind)]


def newest_state_file(kind):
    return f"../version-3/states/{kind}.json"


def first_state_file(kind):
    return f"{'../version-2/' * (kind in VERSION_2)}states/{kind}.json"


def loader(kind, **more):
    source, options = LOADERS[kind]()
    return bk.Loader(source, **{"batch_size": 3, "seed": 7, "transform": drawn, **options, **more})


def two_passes(loader):
    return json.loads(json.dumps([everything(batch) for _ in range(2) for batch in loader]))


def state_and_batches(kind):
    """A state from two steps into epoch 1, and what the same loader went on to deliver."""
    running = loader(kind)
    running.set_epoch(1)
    if kind == "resized":  # Such a state has an origin.
        earlier = loader(kind, batch_size=5)
        earlier.set_epoch(1)
        next(iter(earlier))
        running.load_state_dict(earlier.state_dict())
    if kind == "carried":  # Such a state says how far the old rules hold.
        running.load_state_dict(json.loads((STORED / "states/cycled.json").read_text())["state"])
    if kind == "mix-changed-carried":  # Its first phase is in the order of the first release.
        running.load_state_dict(
            json.loads((STORED / "states/mix-with-length.json").read_text())["state"]
        )
    batches = iter(running)
    list(itertools.islice(batches, 1 if kind.endswith("carried") else 2))
    return running.state_dict(), [*map(everything, batches), *map(everything, running)]


def write_state(kind, path):
    state, batches = state_and_batches(kind)
    lines = ",\n".join(map(json.dumps, batches))
    path.write_text(f'{{"state": {json.dumps(state)},\n"then": [\n{lines}\n]}}\n')


TEXT = "".join(f"{n * n} éclairs, {n} figs. " for n in range(16))
HELD_OUT = "Only 49 éclairs, 7 figs; 144 éclairs, 12 figs!"
IDS = np.arange(330) ** 2 % 997 + 70_000


def index(corpus, kind):
    embed = bk.retrieval.NgramEncoder(16)
    return bk.retrieval.ChunkIndex.build(corpus, 6, embed, kind=kind, progress=False)


def write_dataset(source, path, **options):
    built = index(source, "exact")
    bk.retrieval.build_dataset(built, path, chunks_per_sample=2, progress=False, **options)


def write_vocab(path):
    specials = {"bos": "<s>", "eos": "</s>", "specials": ["<mask>"]}
    texts = ["The cat saw the Éclair.", ["the", "cat", "\ud800"]]
    bk.text.Vocab.build(texts, lowercase=True, **specials).save(path)


def cached_rows():
    """A source and a transform, which between them give every kind of record."""

    def make(row):
        sample = {
            "input_ids": [7**row + at for at in range(row)],
            "signed": np.arange(-row, 2, dtype="i2"),
            "picture": np.arange(6, dtype="u1").reshape(1, 2, 3) + row,
            "draws": (bk.rng().random(), np.random.rand()),
            "names": np.array([f"row {row}"]),
        }
        return [sample] * (row % 3)

    return range(14), FlatMap(make)


def write_trainer_position(path):
    """What use_loader adds to the checkpoint after a first step."""
    from batchkit.integrations._transformers import _checkpoints
    from tests.integrations import transformers_tiny as tiny

    running = tiny.make_loader(tiny.samples(12), shuffle=True)
    next(iter(running))
    args = SimpleNamespace(world_size=1, process_index=0, gradient_accumulation_steps=1)
    _checkpoints.save(path, running.state_dict(), running, args)


def write_remote_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rows = [{"__key__": f"k{row}", "cls": row} for row in range(3)]
    (folder / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    members = [(f"k{row}.cls", b"%d" % row) for row in range(3)]
    (folder / "a.tgz").write_bytes(gzip.compress(tar_bytes(members), mtime=0))
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "a.parquet", row_group_size=2)
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as file:
        file.write_table(table, 2)


def remote_sources(cache):
    """Sources of the stored files, behind URLs and with versions that are the same in each run."""
    import fsspec

    memory = fsspec.filesystem("memory")
    for path in (STORED / "remote").iterdir():
        memory.pipe(f"/stored/{path.name}", path.read_bytes())
        memory.store[f"/stored/{path.name}"].created = dt.datetime(
            2031, 1, 1, tzinfo=dt.timezone.utc
        )
    kinds = {"jsonl": JsonLines, "tgz": Tar}
    return [
        kinds.get(suffix, Arrow)(f"memory://stored/a.{suffix}", cache_dir=cache)
        for suffix in ("jsonl", "tgz", "parquet", "arrow")
    ]


def write_file_indexes(path):
    with tempfile.TemporaryDirectory() as cache:
        remote_sources(cache)
        shutil.copytree(f"{cache}/indexes", path)


def write_missing():
    writers = {
        "rows.jsonl": lambda path: path.write_text("".join(f'{{"n": {n}}}\n' for n in range(14))),
        "tokens.npy": lambda path: np.save(path, np.arange(41, dtype="<u2")),
        "vocab-words.json": write_vocab,
        "vocab-characters.json": bk.text.Vocab.build(["abba c"], tokenizer=list, pad=None).save,
        "../version-2/vocab-words.json": write_vocab,
        "cached": lambda path: Cached(*cached_rows(), path=path),
        "../version-2/cached": lambda path: Cached(*cached_rows(), path=path, version="1"),
        "trainer": write_trainer_position,
        "remote": write_remote_files,
        "file-indexes": write_file_indexes,
        "../version-2/file-indexes": write_file_indexes,
        "index-exact": lambda path: index(TEXT, "exact").save(path),
        "index-ivfpq": lambda path: index(IDS, "ivfpq").save(path),
        "retro-text": lambda path: write_dataset(TEXT, path),
        "retro-ids": lambda path: write_dataset(IDS, path, neighbors=3, seed=5),
        "retro-held-out": lambda path: write_dataset(TEXT, path, corpus=HELD_OUT),
    }
    for name, make in VALUES.items():
        writers[f"serde/{name}.msgpack"] = lambda p, m=make: p.write_bytes(bk.serde.dumps(m()))
    for kind in LOADERS:
        writers[newest_state_file(kind)] = lambda path, kind=kind: write_state(kind, path)
    for name, write in writers.items():
        if not (path := STORED / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
    for lock in STORED.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    write_missing()
