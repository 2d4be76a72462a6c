import pickle
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

import batchkit as bk
from tests.servers import Server

pytestmark = pytest.mark.main_env

ROWS = [
    {
        "dense": np.array([i / 3, -np.inf], "f4"),
        "id": np.array([i]),
        "ids": np.array([-1, 2**63 - 1, -(2**63), 127, 128, 300][: i % 7], "i8"),
        "none": np.array([], "f4"),
        "wörds": [b"", b"\0\xff" * 99][: i % 3],
    }
    for i in range(30)
]
ODD = [{"a": np.array([1]), "b": None}, {"b": [b"x"]}, {}]
KINDS = ["plain", "GZIP", "ZLIB"]
WRITER = """
import os, pickle, sys
import tensorflow as tf

def fill(feature, values):
    if values is None:
        return feature.SetInParent()
    kind = "bytes" if type(values) is list else {"f": "float", "i": "int64"}[values.dtype.kind]
    getattr(feature, kind + "_list").SetInParent()
    getattr(feature, kind + "_list").value.extend(values if kind == "bytes" else values.tolist())

def example(row):
    made = tf.train.Example()
    for name, values in row.items():
        fill(made.features.feature[name], values)
    return made.SerializeToString()

def write(path, records, kind=""):
    with tf.io.TFRecordWriter(path, kind) as writer:
        for record in records:
            writer.write(record)

rows, odd = pickle.load(sys.stdin.buffer)
for kind in "", "GZIP", "ZLIB":
    os.mkdir(folder := kind or "plain")
    for at, part in enumerate([rows[:20], [], rows[20:]]):
        write(f"{folder}/train.tfrecord-{at:05}-of-00003", map(example, part), kind)
    open(f"{folder}/dataset_info.json", "w").write("{}")
write("odd", map(example, odd))
sequences = []
for name in "steps", "id":
    made = tf.train.SequenceExample()
    fill(made.context.feature["id"], rows[1]["id"])
    for row in rows[:3]:
        fill(made.feature_lists.feature_list[name].feature.add(), row["ids"])
    sequences.append(made.SerializeToString())
write("sequences", sequences)
write("other", [b"text", b"", tf.io.serialize_tensor([1.0]).numpy()])
for length in 0x8B1F, 0x9C78:  # These start as gzip and zlib do.
    write(f"{length}", [bytes(length)])
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tfrecord"), pickle.dumps([ROWS, ODD])
    subprocess.run([sys.executable, "-c", WRITER], input=rows, cwd=folder, check=True)
    return folder


def first_shard(written, kind="plain"):
    return (written / kind / "train.tfrecord-00000-of-00003").read_bytes()


def framed(*records):
    import google_crc32c

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(one))) + checked(one) for one in records)


def source_of(tmp_path, data, **options):
    (tmp_path / "a.tfrecord").write_bytes(data)
    return bk.sources.TFRecord(tmp_path / "a.tfrecord", **options)


def batches(source, **options):
    with bk.Loader(source, 8, fields={"ids": bk.Pad()}, backend="numpy", **options) as loader:
        return repr([dict(batch) for batch in loader])


@pytest.mark.parametrize("kind", KINDS)
def test_files_give_the_rows_that_tensorflow_wrote(written, kind):
    source = bk.sources.TFRecord(written / kind)
    assert repr(list(source)) == repr(source.__getitems__(range(30))) == repr(ROWS)
    assert source.fingerprint() == bk.sources.TFRecord(f"{written}/plain/train.*").fingerprint()
    assert source.locate([21])[0] == [f"{written}/{kind}/train.tfrecord-00002-of-00003"]
    assert batches(source, shuffle=True, seed=0) == batches(ROWS, shuffle=True, seed=0)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_local_and_served_files_of_every_kind(written, tmp_path, start):
    with Server(written) as server:
        paths = [*(written / kind for kind in KINDS), *(server.url(f"{kind}/") for kind in KINDS)]
        source = bk.sources.TFRecord(paths, **server.where(tmp_path))
        for piece in [path for path in tmp_path.rglob("*") if path.suffix == ".piece"]:
            piece.unlink()  # So the workers download them.
        found = batches(source, num_workers=2, pool=bk.Processes(start), shuffle=True, seed=0)
    assert found == batches(ROWS * 6, shuffle=True, seed=0)


@pytest.mark.parametrize("kind", KINDS)
def test_any_file_system_of_fsspec_is_read(written, tmp_path, kind):
    import fsspec

    (memory := fsspec.filesystem("memory")).put(f"{written}/{kind}", "/tf", recursive=True)
    try:
        assert repr(list(bk.sources.TFRecord("memory://tf", cache_dir=tmp_path))) == repr(ROWS)
    finally:
        memory.rm("/tf", recursive=True)


def test_tensorflow_is_not_imported(written):
    code = "import sys, batchkit as bk; bk.sources.TFRecord('odd')[0]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=written).split()
    assert b"tensorflow" not in modules


def test_the_usual_names_are_found(written, tmp_path):
    names = ["a-00000-of-01024", "b.tfrec", "c-1-of-2.tfrecords.gz", "d.tfrecord-1-of-2.gz"]
    for name in [*names, "a-00000-of-01024.idx", "features.json"]:
        (tmp_path / name).write_bytes(first_shard(written))
    assert len(bk.sources.TFRecord(tmp_path)) == 20 * len(names)


def test_features_may_be_absent_or_have_no_type(written):
    source = bk.sources.TFRecord(written / "odd")
    assert repr(list(source)) == repr(source.__getitems__([0, 1, 2])) == repr(ODD)


def test_a_sequence_example_has_a_list_of_steps_unless_a_name_is_taken(written):
    source = bk.sources.TFRecord(written / "sequences")
    assert repr(source[0]) == repr({"id": ROWS[1]["id"], "steps": [r["ids"] for r in ROWS[:3]]})
    with pytest.raises(bk.SourceError, match=r"row 1 .*'id' names both(.|\n)*raw=True"):
        source[1]


def test_other_records_are_refused_as_examples_and_read_raw(written):
    source, raw = (bk.sources.TFRecord(written / "other", raw=raw) for raw in (False, True))
    for row in 0, 2:
        with pytest.raises(bk.SourceError, match=rf"other, row {row} cannot(.|\n)*raw=True"):
            source[row]
    assert framed(*raw) == (written / "other").read_bytes()
    assert next(iter(bk.Loader(raw, 2, backend="numpy"))) == [b"text", b""]
    assert raw.fingerprint() != source.fingerprint()


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_is_not_taken_for_a_compression(written, length):
    assert list(bk.sources.TFRecord(written / str(length), raw=True)) == [bytes(length)]


@pytest.mark.parametrize("kind", KINDS)
def test_files_may_be_joined_but_not_cut(written, tmp_path, kind):
    data = first_shard(written, kind)
    assert repr(list(source_of(tmp_path, data * 2))) == repr(ROWS[:20] * 2)
    for cut in data[:-1], data[:-5], data[:30], data + data[:5], data + data[:13]:
        with pytest.raises(bk.SourceError, match=r"a.tfrecord: the file is damaged or cut short"):
            source_of(tmp_path, cut)


def test_a_large_zlib_stream_is_read_in_blocks(tmp_path):
    records = [bytes(3 << 20), random.Random(0).randbytes(3 << 20), b"last"]
    assert list(source_of(tmp_path, zlib.compress(framed(*records), 1), raw=True)) == records


def test_no_changed_byte_goes_unnoticed(written, tmp_path):
    data = framed(*list(source_of(tmp_path, first_shard(written), raw=True))[:2])
    for at in range(len(data)):
        with pytest.raises(bk.SourceError, match=r"a\.tfrecord"):
            source_of(tmp_path, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]).__getitems__(
                [0, 1]
            )


@pytest.mark.parametrize("raw", [False, True])
def test_damaged_data_is_a_bad_row_that_can_be_skipped(written, tmp_path, raw):
    data = first_shard(written)
    source = source_of(tmp_path, data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], raw=raw)
    options = {"backend": "numpy", "fields": None if raw else {"ids": bk.Pad()}}
    with pytest.raises(bk.BatchkitError, match=r"a.tfrecord, row 19: .* checksum"):
        list(bk.Loader(source, 8, **options))
    loader = bk.Loader(source, 8, max_errors=1, **options)
    assert sum(len(batch if raw else batch["id"]) for batch in loader) == 19


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "no rows"), (b'{"a": 1}\n' * 9, "not a TFRecord"), (b"PAR1" * 9, "is a Parquet")],
)
def test_another_kind_of_file_is_named(tmp_path, data, message):
    with pytest.raises(bk.SourceError, match=message):
        source_of(tmp_path, data)


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def example(*features):
    return field(1, b"".join(field(1, field(1, name) + field(2, one)) for name, one in features))


def test_lists_may_be_unpacked_or_in_several_runs(tmp_path):
    half = struct.pack("<f", 0.5)
    forms = [
        (field(1, b"\x01\xac\x02"), field(1, half * 2)),
        (b"\x08\x01\x08\xac\x02", (b"\x0d" + half) * 2),
        (field(1, b"\x01") + field(1, b"\xac\x02"), field(1, half) + b"\x0d" + half),
    ]
    records = [example((b"i", field(3, ints)), (b"f", field(2, floats))) for ints, floats in forms]
    [batch] = bk.Loader(source_of(tmp_path, framed(*records)), 3, backend="numpy")
    assert (batch["i"].tolist(), batch["f"].tolist()) == ([[1, 300]] * 3, [[0.5, 0.5]] * 3)


@pytest.mark.parametrize("other", [field(3, field(1, b"\x01")), field(3, b"\x08\x01")])
def test_bytes_stay_lists_in_a_batch_that_has_none(tmp_path, other):
    records = [example((b"b", field(1, one)), (b"i", other)) for one in (b"", field(1, b"x"))]
    loader = bk.Loader(source_of(tmp_path, framed(*records)), 1, backend="numpy")
    assert [batch["b"] for batch in loader] == [[[]], [[b"x"]]]
    assert type(loader.peek()["b"]) is list
