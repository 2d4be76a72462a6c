#!/usr/bin/env python3
"""Fuzz one of batchkit's readers, guided by coverage. Needs Linux and `pip install atheris`.

    python tools/fuzz.py serde 60           # for 60 seconds, from the same seeds each time
    python tools/fuzz.py serde FILE...      # try saved inputs again

Any input must give a right result or a BatchkitError, quickly and in little memory. The first input
for each other outcome is saved under build/fuzz, and the exit status is then not 0.
"""

import contextlib
import datetime
import decimal
import faulthandler
import gzip
import io
import json
import logging
import os
import random
import re
import resource
import signal
import struct
import sys
import tarfile
import tempfile
import traceback
import uuid
import warnings
import zlib
from pathlib import Path

import atheris
import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

with atheris.instrument_imports(include=["batchkit"]):
    import batchkit as bk
    from batchkit import Loader, retrieval, serde, sources, text, timeseries
    from batchkit._collate._columns import samples_of
    from batchkit._core._stored_folder import spot_checks

MOST_SECONDS, MOST_BYTES, MOST_ROWS = 2, 1 << 29, 40
TEXT = "the quick brown fox jumps over the lazy dog, é. " * 3
ODD = [None, True, False, 0, 1, -1, 2, 7, 255, 10**6, 2**31, 2**40, 2**62 - 1, 2**63, 2**64 - 1]
ODD += [1.0, 0.5, 1e308, float("nan"), float("inf"), "", "a", "\0", "9" * 40, [], {}, [[]], [0]]
ODD_IN_JSON = [*ODD, 10**400, "\ud800", json.loads("[" * 70 + "]" * 70)]

# A target gives its seeds, and a function that tries one input. It runs in an empty folder.


def fuzz_serde():
    def check(data):
        value = serde.loads(data)
        serde.loads(serde.dumps(value))

    stamp = pd.Timestamp("2031-02-03 04:00", tz="Europe/Paris")
    record = np.dtype([("a", "i1"), ("b", ">f4", (2,))], align=True)
    values = [
        *(np.ones((2, 1), kind) for kind in ("f4", "?", "U2", "M8[s]", "O", record)),
        *(np.float16(1), np.str_("a"), np.zeros(1, record)[0], 2**70, "\ud800", 1j, bytearray(1)),
        *({(1, 2): {3}}, frozenset("a"), decimal.Decimal(1), uuid.UUID(int=1), Path("a")),
        *(stamp, stamp.to_pydatetime(), stamp.date(), stamp.timetz(), datetime.timedelta(1)),
        *({"a": [1, (2.5, "b", (None,))], "c": b"d"}, [b"a", [b"b"]]),
        *(pd.Period("2031-02"), pd.Timedelta(1), pd.Interval(0, 1), pd.NaT, pd.NA),
        *(next(iter(Loader([row], backend="numpy"))) for row in ({"x": 1}, (1, "a"))),
    ]
    return [serde.dumps(value) for value in values], check


def read_rows(source):
    rows = range(min(len(source), MOST_ROWS))
    with contextlib.suppress(bk.BatchkitError):
        next(iter(Loader(source, len(rows) or 1, backend="numpy")), None)
    return [source[row] for row in rows]


def saved(data, name="input"):
    Path(name).unlink(missing_ok=True)  # The last input may still be mapped.
    Path(name).write_bytes(data)
    return name


def fuzz_jsonlines():
    def check(data):
        rows = read_rows(source := sources.JsonLines(saved(data)))
        if source.__reader__.gives_columns:
            columns = source.__reader__.columns(np.arange(len(rows)), np.empty, None)
            assert repr(samples_of(columns)) == repr(rows)
        if data.startswith(b'{"') and data.isascii():
            lines = [line for line in re.split(rb"[\r\n]", data) if line.strip(b" \t")]
            assert repr(rows) == repr([json.loads(line.decode()) for line in lines[:MOST_ROWS]])

    lines = '{"a": [1, 2.5], "b": "x"}\r\n\n{"a": [3, 4], "b": null}\n'
    seeds = [lines.encode(code) for code in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")]
    return [*seeds, gzip.compress(seeds[0], mtime=0), b"[1]\n[2]", b'{\n "a": 1\n}'], check


def fuzz_tar():
    logging.disable()  # Most changes of a name get a warning.

    def check(data):
        # Few changes leave a header's checksum right, so that is mended.
        blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
        for block in blocks:
            if block[257:262] == b"ustar":
                block[148:156] = b"%06o\0 " % (sum(block[:148] + block[156:]) + 256)
        data = b"".join(blocks)
        for row in read_rows(sources.Tar(saved(data))):
            assert data.startswith(b"\x1f\x8b") or row.get("bin", b"") in data

    def archive(form, members):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as tar:
            for name, data in members.items():
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
            return file.getvalue() + bytes(512)

    np.save(npy := io.BytesIO(), np.ones(2))
    members = [{"a.bin": b"x", "a.cls": b"1", "b.txt": b"b"}, {"é/" * 60 + "a.json": b"[1]"}]
    members += [{"a.npy": npy.getvalue(), "a.msgpack": msgpack.packb({"a": [1]})}]
    forms = tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    seeds = [archive(form, some) for form in forms for some in members]
    return [*seeds, gzip.compress(seeds[0], mtime=0)], check


def fuzz_tfrecord():
    """An input is a file, and also the records of one, since few changes keep a checksum right."""
    with atheris.instrument_imports(include=["batchkit"]):
        from batchkit.sources._tfrecord import _example, _framing, _tfrecord  # noqa: F401

    def checked(data):
        return data + struct.pack("<I", _framing.masked(_framing.crc32c()(data)))

    def framed(data):
        parts = data.split(b"||")[:MOST_ROWS]
        return b"".join(checked(struct.pack("<Q", len(one))) + checked(one) for one in parts)

    def check(data):
        with contextlib.suppress(bk.BatchkitError):
            read_rows(sources.TFRecord(saved(data)))
        records = list(sources.TFRecord(saved(framed(data)), raw=True))
        assert records == data.split(b"||")[:MOST_ROWS]
        rows = read_rows(source := sources.TFRecord("input"))
        assert repr(rows) == repr(source.__getitems__(range(len(rows))))
        assert repr(rows) == repr(list(map(_example.parse_example, records)))

    features = [{"bytes": {"value": [b"ab", b""]}}, {"float32": {"value": [0.5, 2]}}]
    features += [{"int64": {"value": [1, 300, -1]}}, {"int64": {}}]
    pairs = [{"name": name, "feature": feature} for name, feature in zip("abcd", features)]
    steps = {"pairs": [{"name": "s", "feature": {"steps": [*features, {}]}}]}
    parts = [{"context": {"pairs": some}} for some in (pairs, pairs[::-1])] + [{"sequences": steps}]
    seeds = [_example.example_class()(**part).SerializeToString() for part in parts]
    file = framed(pair := b"||".join(seeds[:2]))
    return [*seeds, pair, file, zlib.compress(file), gzip.compress(file, mtime=0)], check


def fuzz_remote():
    """The same bytes, as a local file and behind a URL, give the same rows."""
    import fsspec

    def check(data):
        kind = sources.Arrow if data[:3] in (b"PAR", b"ARR", b"\xff" * 3) else sources.JsonLines
        kind = sources.Tar if data[257:262] == b"ustar" else kind
        fsspec.filesystem("memory").pipe("input", data)
        remote = read_rows(kind("memory://input", cache_dir="cache", cache_limit="1MB"))
        assert repr(remote) == repr(read_rows(kind(saved(data))))

    return [*fuzz_jsonlines()[0], *fuzz_tar()[0], *fuzz_arrow()[0][:15]], check


def arrow_files(table):
    for write in (pa.ipc.new_file, pa.ipc.new_stream, pq.ParquetWriter):
        file = io.BytesIO()
        with contextlib.suppress(pa.ArrowNotImplementedError):  # Parquet lacks some types.
            with write(file, table.schema) as writer:
                writer.write_table(table, 4)
            yield file.getvalue()


def fuzz_arrow():
    """A batch, which is gathered column by column, holds the rows as they are read one by one."""

    def check(data):
        rows = read_rows(source := sources.Arrow(saved(data)))
        assert repr(rows) == repr(
            samples_of(source.__reader__.columns(np.arange(len(rows)), np.empty, None))
        )
        for rule in (bk.Stack(missing=0), bk.Pad(missing=[])):
            with contextlib.suppress(bk.BatchkitError):
                Loader(source, len(rows), fields={"*": rule}, backend="numpy").peek()
        hashed = {"fields": {"x": bk.Hash(1000)}, "backend": "numpy"}
        for size in (len(rows), 256):  # The buckets of a large batch are stored.
            order = [np.arange(size) % len(rows)]
            found = Loader(source, batch_sampler=order, **hashed).peek()["x"]
            assert np.array_equal(found, bk.batchify(rows, **hashed)["x"][order[0]])

    columns = [
        *map(pa.array, ([1, None], [0.5, None], [True, None], ["ab", None], [[1], [2, None]])),
        *map(pa.array, ([{"a": 1, "b": [b"x"]}, None], [decimal.Decimal(1), None])),
        pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.array(["a" * 20, "b"], pa.string_view()),
        pa.array([1, 2], pa.timestamp("s", "Europe/Paris")),
        pa.array(pd.period_range("2031", periods=2, freq="D")),
        *(pa.array(values).dictionary_encode() for values in (["a", None], [1, 2])),
        *map(pa.array, ([["a", None], None], [[{"a": 0.5}, None], []], [b"a" * 40, None])),
        pa.RunEndEncodedArray.from_arrays([1, 2], ["a", "b"]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), "f4")),
        pa.UnionArray.from_sparse(pa.array([0, 1], "i1"), [pa.array([1, 2]), pa.array(["a", "b"])]),
    ]
    # Up to three rows would be read one by one.
    tables = [pa.table({"x": pa.concat_arrays([column] * 3)}) for column in columns]
    return [file for table in tables for file in arrow_files(table)], check


def fuzz_series():
    def check(data):
        head, _, rest = data.partition(b"\n")
        saved(head, "metadata.json")
        series = timeseries.Series.load(saved(rest, "data.json"))
        for row in range(len(series)):
            assert series[row]["target"].dtype == np.float32
        next(iter(Loader(timeseries.Windows(series, 2, 1, mode="predict"), backend="numpy")))

    record = {"start": "2031-02-03 04:00", "target": [1, None, 2.5], "item_id": "a"}
    record |= {"feat_static_cat": [1], "feat_dynamic_real": [[1, 2, 3, 4]]}
    flat = {"start": pd.Timestamp("2031", tz="CET"), "target": [1, 2], "target._np_shape": [1, 2]}
    files = [f"{json.dumps(record)}\n".encode() * 2, *arrow_files(pa.Table.from_pylist([flat]))]
    heads = [b'{"freq": "%s"}\n' % freq for freq in (b"h", b"2W-MON", b"B", b"Q", b"us")]
    return [head + files[0] for head in heads] + [heads[0] + file for file in files[1:]], check


def fuzz_tokens():
    def check(data):
        index, _, rest = data.partition(b"||") if data.startswith(b"MMID") else (b"", b"", data)
        saved(index, "input.idx")
        source = sources.Tokens(saved(rest, "input.bin"), 3, dtype="u2", shift=True)
        source.fingerprint()
        for row in read_rows(source):
            assert row["input_ids"].astype("u2").tobytes() in rest
            assert (row["input_ids"][1:] == row["targets"][:-1]).all()
        for eos in (4, None):
            for row in read_rows(
                sources.Tokens("input.bin", 3, dtype="u2", eos=eos, positions="at")
            ):
                assert row["at"].tolist() in ([0, 1, 2], [0, 1, 0], [0, 0, 1], [0, 0, 0])

    ids, npy = np.arange(10, dtype="u2"), io.BytesIO()
    np.save(npy, ids.reshape(2, 5))
    llmc = np.array([20240520, 1, 10] + [0] * 253, "i4").tobytes()
    megatron = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 4, 6, 0, 8, 0, 2) + b"||"
    return [npy.getvalue(), *(start + ids.tobytes() for start in (b"", llmc, megatron))], check


def fuzz_cached():
    def check(data):
        # An input takes the place of the file whose seed it is nearest to in length.
        changed = min(files, key=lambda name: abs(len(files[name]) - len(data)))
        contents = {**files, changed: data}
        if changed != "manifest.json":  # As in a large folder, where opening looks at little.
            arrays = {name: np.frombuffer(contents[name], "u1") for name in manifest["checks"]}
            checks = spot_checks(arrays)
            contents["manifest.json"] = json.dumps({**manifest, "checks": checks}).encode()
        for name, content in contents.items():
            saved(content, f"rows/{name}")
        cached = sources.Cached(None, path="rows")
        with contextlib.suppress(bk.BatchkitError):
            read_rows(sources.Tokens(cached, 3, eos=0))
        read_rows(cached)

    rows = [{"input_ids": [row] * row, "x": np.ones((2, 9)), "name": "a"} for row in range(3)]
    sources.Cached(rows, path="rows")
    files = {path.name: path.read_bytes() for path in Path("rows").glob("[!w]*")}
    manifest = json.loads(files["manifest.json"])
    return list(files.values()), check


def fuzz_vocab():
    def check(data):
        vocab = text.Vocab.load(saved(data))
        assert [vocab[token] for token in vocab] == list(range(len(vocab)))
        vocab.save("again")
        assert text.Vocab.load("again") == vocab

    text.Vocab(["<p>", "<u>", "a", "é"], pad="<p>", unk="<u>").save("seed")
    return [Path("seed").read_bytes()], check


def fuzz_manifests():
    def check(data):
        if b"huggingface" in data:  # It would look for a model.
            return
        for name in ("index", "dataset"):
            saved(data, f"{name}/manifest.json")
        with contextlib.suppress(bk.BatchkitError):
            loaded = retrieval.ChunkIndex.load("index")
            assert len(loaded.corpus) == len(TEXT)
            loaded.search([TEXT[: loaded.chunk_len]])
        dataset = retrieval.RetroDataset("dataset")
        for row, right in zip(read_rows(dataset), rows, strict=True):
            assert dataset.alphabet is None or row["src"].max() < len(dataset.alphabet)
            if dataset.chunk_len == 8:  # With another, it is a true manifest of other rows.
                assert all(np.array_equal(row[name], right[name]) for name in right)

    index = retrieval.ChunkIndex.build(TEXT, 8, progress=False)
    index.save("index")
    rows = read_rows(retrieval.build_dataset(index, "dataset", chunks_per_sample=4, progress=False))
    return [Path(name, "manifest.json").read_bytes() for name in ("index", "dataset")], check


def fuzz_labml():
    def check(data):
        dataset = retrieval.RetroDataset.from_labml(saved(data), {chr(n): n for n in range(256)})
        for row, (src, tgt, _) in zip(read_rows(dataset), json.loads(data)):
            assert (dataset.decode(row["src"]), dataset.decode(row["tgt"])) == (src, tgt)

    rows = [["abcd", "bcde", [["abcd", ""], ["bcda"]]], ["abc", "bcd", [[], []]]]
    return [json.dumps(seed).encode() for seed in (rows, rows[:1] * 2)], check


def fuzz_images():
    from PIL import Image

    with atheris.instrument_imports(include=["batchkit"]):
        from batchkit.images import Decode, _opening, _picture  # noqa: F401

    _picture.MOST_PIXELS = 1 << 20  # The real limit allows more time and memory than an input has.

    def check(data):
        for decode in decodes:
            try:
                first, again = (decode._apply({"x": data})["x"] for _ in range(2))
            except ValueError as error:
                if not str(error).startswith("the picture in field"):
                    raise
            else:
                assert np.array_equal(first, again)

    def file(image, kind, **options):
        image.save(saved := io.BytesIO(), kind, **options)
        return saved.getvalue()

    decodes = [Decode("x", mode="RGBA"), Decode("x", 5, crop=0.3), Decode("x", (2, 3), mode="L")]
    decodes += [Decode("x", mode="P"), Decode("x", (3, 2), mean=0.5, interpolation="bicubic")]
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 12, 3), dtype="u1"))
    (exif := Image.Exif())[0x112] = 6
    seeds = [file(image, kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")]
    seeds += [file(image.convert(mode), "JPEG", progressive=True) for mode in ("L", "RGB", "CMYK")]
    seeds += [file(image.convert(mode), "PNG") for mode in ("1", "P", "LA")]
    seeds += [file(image, "JPEG", restart_marker_rows=1), file(Image.new("I;16", (3, 2)), "PNG")]
    return seeds, check


def fuzz_sound():
    import av
    import soundfile

    with atheris.instrument_imports(include=["batchkit"]):
        from batchkit.audio import Decode, _opening, _recording  # noqa: F401

    _recording.MOST_SAMPLES = 1 << 20  # As for pictures.

    def check(data):
        for decode, dimensions, most in decodes:
            try:
                first, again = (decode({"x": data})["x"] for _ in range(2))
            except ValueError as error:
                if not str(error).startswith("the sound in field"):
                    raise
            else:
                assert (first.dtype, first.ndim) == (np.float32, dimensions) and len(first) <= most
                assert np.array_equal(first, again, equal_nan=True)

    def by_soundfile(kind, subtype=None):
        soundfile.write(saved := io.BytesIO(), tone[:400], 8000, subtype, format=kind)
        return saved.getvalue()

    def by_pyav(kind, codec, **options):
        with av.open(saved := io.BytesIO(), "w", kind, options) as out:
            stream = out.add_stream(codec, 8000, layout="mono", bit_rate=8000)
            frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            out.mux([*stream.encode(frame), *stream.encode(None)])
        return saved.getvalue()

    decodes = [(Decode("x", mono=False), 2, _recording.MOST_SAMPLES)]
    decodes += [(Decode("x", 6000, seconds=0.02, start="center"), 1, 120)]
    tone = np.sin(np.arange(4000, dtype="f4") / 5) / 2
    seeds = [by_soundfile(kind) for kind in ("WAV", "RF64", "AIFF", "NIST", "FLAC", "OGG", "MP3")]
    seeds += [by_soundfile("WAV", subtype) for subtype in ("FLOAT", "PCM_24", "IMA_ADPCM")]
    seeds += [by_pyav(kind, "libopus") for kind in ("ogg", "webm")]
    seeds += [by_pyav(kind, "aac") for kind in ("mp4", "adts")]
    seeds += [by_pyav(kind, "libmp3lame") for kind in ("mp3", "wav")]
    return [*seeds, by_pyav("mp3", "libmp3lame", write_xing="0")], check


def fuzz_video():
    import av

    with atheris.instrument_imports(include=["batchkit"]):
        from batchkit.video import Decode, _container, _open_files  # noqa: F401

    _container._MOST_PIXELS = 1 << 16  # As for pictures.

    def check(data):
        for decode in decodes:
            try:
                clip = decode({"x": data})["x"]
            except ValueError as error:
                if not str(error).startswith("the video in field"):
                    raise
            else:
                assert clip.ndim == 4 and len(clip) <= 3

    def file(codec, kind, **options):
        with av.open(saved := io.BytesIO(), "w", kind, options=options) as out:
            stream = out.add_stream(codec, 25, {"g": "4", "bf": "2"}, width=16, height=16)
            for level in range(8):
                pixels = np.full((16, 16, 3), level, np.uint8)
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            out.mux(stream.encode())
        return saved.getvalue()

    decodes = [Decode("x", frames=3, stride=2, start="center"), Decode("x", 4, frames=2, fps=5)]
    seeds = [file("h264", kind) for kind in ("mp4", "matroska", "mpegts")]
    seeds += [file("h264", "mp4", movflags="frag_keyframe+empty_moov"), file("libvpx-vp9", "webm")]
    return seeds, check


def fuzz_state():
    class Stream:
        def __iter__(self):
            return iter(range(20))

    def check(data):
        try:
            kind, state = json.loads(data)
            arguments = kinds[kind]
        except (ValueError, TypeError, LookupError, RecursionError):
            return
        loader = Loader(**arguments, backend="numpy")
        loader.load_state_dict(state)
        state = loader.state_dict() if isinstance(state, list) else state
        far = re.search(r"\d{4}", repr([state["epoch"], state["position"], state["origin"]]))
        lost = state["tasks"] == "lanes" and state["position"] is None
        rereads = state["tasks"] == "blocks" or "sampler" in arguments or lost
        if far and state["cycles"] and rereads:
            return  # The only way there is to read all that comes before.
        for _ in range(2):
            for step, batch in enumerate(loader):
                assert step < 20 and len(batch) and set(batch.tolist()) <= set(range(20))
            json.dumps(loader.state_dict())

    rows = {"dataset": list(range(20)), "batch_size": 3}
    quarters = [range(first, 20, 4) for first in range(4)]
    kinds = [
        rows,
        {**rows, "dataset": sources.Streams(quarters, lanes=2)},
        {**rows, "dataset": sources.Streams(quarters, lanes=2, shuffle=True), "shuffle_window": 4},
        {**rows, "shuffle": True, "shard": bk.Shard(1, 2)},
        {**rows, "sampler": range(20)},
        {**rows, "shuffle": True, "transform": bk.transforms.Filter(bool)},
        {**rows, "dataset": Stream(), "shuffle_window": 4},
        {"dataset": rows["dataset"], "batch_sampler": bk.ByLength(range(1, 21), max_tokens=40)},
    ]
    kinds += [{**kind, "batches_per_epoch": 4} for kind in kinds]
    mixed = sources.Streams([quarters, quarters[:2]], lanes=2, weights=[2, 1])
    kinds.append({**rows, "dataset": mixed, "batches_per_epoch": 4})
    seeds = []
    for kind, arguments in enumerate(kinds):
        loader = Loader(**arguments, backend="numpy")
        next(iter(loader))
        seeds.append(json.dumps([kind, loader.state_dict()]).encode())
        if isinstance(arguments["dataset"], sources.Streams):  # From two ranks, for this one.
            ranks = [Loader(**arguments, shard=bk.Shard(rank, 2, even=False)) for rank in (0, 1)]
            for loader in ranks:
                next(iter(loader))
            seeds.append(json.dumps([kind, [loader.state_dict() for loader in ranks]]).encode())
    return seeds, check


def changed(tree, odd, rng):
    """A tree with one part replaced, repeated or left out."""
    if not (tree and isinstance(tree, (list, dict))) or rng.random() < 0.1:
        return tree + rng.choice([-1, 1]) if type(tree) is int and rng.random() < 0.3 else odd
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if (roll := rng.random()) < 0.05:
        del tree[key]
    elif roll < 0.1 and isinstance(tree, list):
        tree.append(tree[key])
    else:
        tree[key] = changed(tree[key], odd, rng)
    return tree


def mutate(data, most, seed):
    """Few changes of bytes leave JSON or msgpack well formed, so half are changes of values."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        with contextlib.suppress(ValueError, RecursionError):
            lines = data.splitlines() if b"\n{" in data else [data]
            at = rng.randrange(len(lines))
            tree = changed(json.loads(lines[at]), rng.choice(ODD_IN_JSON), rng)
            lines[at] = json.dumps(tree).encode()
            return b"\n".join(lines)[:most]
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            return msgpack.packb(changed(msgpack.unpackb(data), rng.choice(ODD), rng))[:most]
        if data:  # Arrow's offsets hold only while the length stays.
            at = rng.randrange(len(data))
            return data[:at] + bytes([rng.choice([0, 1, 127, 255, data[at] ^ 1])]) + data[at + 1 :]
    return atheris.Mutate(data, most)


class TooSlow(BaseException):
    """Not an Exception, which a reader might take for the input's fault."""


def too_slow(number, frame):
    raise TooSlow


def watched(check, prefix):
    """``check``, noting each kind of failure once, so that one does not hide the next."""
    seen, ignored = set(), []
    sys.unraisablehook = ignored.append

    def run(data):
        ignored.clear()
        try:
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                check(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            if ignored:
                raise ignored[0].exc_value
        except (Exception, TooSlow) as error:
            if isinstance(error, bk.BatchkitError) and not isinstance(error.__cause__, MemoryError):
                return
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "/batchkit/" in frame.filename] or frames
            place = "" if isinstance(error, TooSlow) else f"-{own[-1].name}-{own[-1].lineno}"
            if (name := f"{prefix}{type(error).__name__}{place}") not in seen:
                seen.add(name)
                Path(name).write_bytes(data)
                Path("failed").touch()
                print(f"FINDING {name}", *traceback.format_exception(error, limit=-4), sep="\n")

    signal.signal(signal.SIGPROF, too_slow)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MOST_BYTES, used + MOST_BYTES))
    return run


def main(target="", *rest):
    if f"fuzz_{target}" not in globals() or not rest:
        names = [name[5:] for name in globals() if name.startswith("fuzz_")]
        sys.exit(f"{__doc__}\nThe targets: {', '.join(names)}.")
    found = Path(__file__).resolve().parent.parent / "build" / "fuzz"
    found.mkdir(parents=True, exist_ok=True)
    inputs = [] if rest[0].isdigit() else [Path(name).read_bytes() for name in rest]
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    pa.set_memory_pool(pa.system_memory_pool())  # The others set aside more than the limit.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # libFuzzer ends its process, so it gets a child.
        if child := os.fork():
            return bool(os.waitpid(child, 0)[1]) or os.path.exists("failed")
        faulthandler.enable()
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
        seeds, check = globals()[f"fuzz_{target}"]()
        os.mkdir("corpus")
        for number, seed in enumerate(seeds):
            saved(seed, f"corpus/{number}")
            with contextlib.suppress(bk.BatchkitError):
                check(seed)  # Imports are not to count as an input's time or memory.
        run = watched(check, f"{found}/{target}-")
        for data in inputs:
            run(data)
        if not inputs:
            flags = f"-max_total_time={rest[0]} -seed=1 -timeout=20 -max_len=4096 -verbosity=0"
            flags = [*flags.split(), "-print_final_stats=1", f"-artifact_prefix={found}/{target}-"]
            atheris.Setup([sys.argv[0], "corpus", *flags], run, custom_mutator=mutate)
            atheris.Fuzz()
        os._exit(0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
