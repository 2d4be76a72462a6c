"""One table of folders, with what each gives through any source and from any store."""

import gzip
import io
import json
import re

import numpy as np
import pytest

import batchkit as bk
from tests.shards import tar_bytes


class Refused:
    """What the message lists, and the files that its glob gives."""

    def __init__(self, said, gives=None):
        self.said, self.gives = said, gives


# The files, the path below their folder, and the result. "@" stands for the format's extension.
SHARDS = {
    "order": ("a/2@ a/10@ a-b/1@ b@", "", "a/10@ a/2@ a-b/1@ b@"),
    "notes": ("a@ README.md LICENSE _SUCCESS dataset_info.json state.json notes.txt", "", "a@"),
    "companions": ("a@ a@.md5 a@.bak .a@.crc .b@ _temporary/b@ log.csv", "", "a@"),
    "bare": ("000001_0 000000_0 README _SUCCESS", "", "000000_0 000001_0"),
    "numbered": ("a@-00000-of-00002 a@-00001-of-00002", "", "a@-00000-of-00002 a@-00001-of-00002"),
    "deep": ("a@ x/y/b@ x/_tmp/c@ x/d.csv", "**/*@", "a@ x/y/b@"),
    "folders": ("a@ x/b@ y/z/c@", "*/", "x/b@ y/z/c@"),
    "spelled": ("a.raw b.raw c@", "*.raw", "a.raw b.raw"),
    "brackets": ("x[1]@ x1@", "x[1]@", "x[1]@"),
    "class": ("x1@ x2@ x3@", "x[12]@", "x1@ x2@"),
    "topics": ("dev_docs@ unit_test@ wiki@", "", "dev_docs@ unit_test@ wiki@"),
    "one_split": ("en/train/a@ en/test/a@ fr/train/a@", "*/train/*", "en/train/a@ fr/train/a@"),
    "splits": ("train@ val@", "", Refused("several splits: train@, val@", "train@")),
    "split_shards": (
        "w_train_0@ w_train_1@ w_test_0@",
        "*@",
        Refused("several splits: w_train_0@, w_test_0@", "w_train_0@ w_train_1@"),
    ),
    "split_folders": (
        "en/train/0@ en/dev/0@ fr/train/1@",
        "",
        Refused("several splits: en/train/0@, en/dev/0@", "en/train/0@ fr/train/1@"),
    ),
    "held_out": ("00@ 01@ val@", "", Refused("several splits: 00@, val@", "00@ 01@")),
    "saved": ("dataset_dict.json a/0@ b/0@", "", Refused("several splits: a/0@, b/0@", "a/0@")),
    "packed_copy": ("a@ a@.gz b@", "", Refused("copies: a@.gz, a@", "a@ b@")),
    "second_download": ("a@ a(1)@ b@", "", Refused("copies: a(1)@, a@", "a@ b@")),
    "kinds": ("a@ b@ part-0", "", Refused("kinds of file: a@, part-0", "a@ b@")),
    "unfinished": ("a@ b@ c@.part", "", Refused("may not be rows: c@.part", "a@ b@")),
    "hidden": ("a@ b@ _c@", "", Refused("may not be rows: _c@", "a@ b@")),
    "zipped": ("a@ b@.zip", "", Refused("may not be rows: b@.zip", "a@")),
    "renamed": ("p-0@ p-1.txt", "", Refused("may not be rows: p-1.txt", "p-0@")),
    "unknown": ("p0@ p1.v2", "", Refused("may not be rows: p1.v2", "p0@")),
    "folder_copy": ("d/a@ d(1)/a@", "", Refused("copies: d(1)/a@, d/a@", "d/a@")),
    "litter": (
        "a@ a@:Zone.Identifier a@.dvc run.py.bak label.labels.txt $RECYCLE.BIN/b@",
        "",
        "a@",
    ),
    "sets": ("trainset@ testset@", "", Refused("splits: trainset@, testset@", "trainset@")),
    "below_a_word": (
        "training_data/train@ training_data/test@",
        "*/*@",
        Refused("several splits", "training_data/train@"),
    ),
    "iceberg": ("t/data/a@ t/metadata/v1.metadata.json", "", Refused("t is an Iceberg table")),
    "hudi": ("k=1/a@ .hoodie/1.commit", "*/*@", Refused("is a Hudi table")),
    "delta": ("k=1/a@ _delta_log/0.json", "*/*@", Refused("is a Delta table")),
    "delta_partition": ("k=1/a@ _delta_log/0.json", "k=1/", Refused("is a Delta table")),
    "nothing": ("README.md", "", Refused("file; it holds README.md")),
}
OF_LINES = {
    "rotated": ("a@ a@.1 a@.2.gz", "", "a@ a@.1 a@.2.gz"),
    "json": ("0.json 1.json metadata.json", "*.json", "0.json 1.json"),
    "text": ("a@ b.txt", "", Refused("may not be rows: b.txt", "a@")),
    "any_name": ("a@ b.jl", "", Refused("may not be rows: b.jl", "a@")),
    "texts": ("README.txt authors.txt books.txt", "*.txt", "authors.txt books.txt"),
    "manifest": ("manifest.json", "", "manifest.json"),
    "labels": ("a@ b@.gz labels.json", "", Refused("kinds of file: a@, labels.json", "a@ b@.gz")),
    "state": ("city.json state.json", "", Refused("may not be rows: state.json", "city.json")),
}
OF_OTHERS = {"wget": ("a@ a@.1", "", Refused("copies: a@.1, a@", "a@"))}

# The files, the folder among them, and each row's label.
CLASSES = {
    "notes": ("cat/1.jpg dog/1.jpg README _SUCCESS labels.csv all.tar.gz", "", [0, 1]),
    "vehicles": ("test_tube/1.jpg train/1.jpg", "", [0, 1]),
    "lacking": ("train/a/1 train/b/1 train/c/1 val/a/1 val/c/1", "val", [0, 2]),
    "affixed": ("seg_train/a/1 seg_train/b/1 seg_test/b/1", "seg_test/", [1]),
    "inner": ("train/images/a/1 train/images/b/1 val/images/b/1", "val/images", [1]),
    "alone": ("val/b/1", "val", [0]),
    "few_shot": ("train/a/1 test/b/1 test/c/1", "test", [0, 1]),
    "more": ("train/b/1 val/a/1 val/b/1", "val", Refused("'train' beside it lacks: a")),
    "splits": ("train/a/1 test/a/1", "", Refused("several splits: train, test")),
    "loose": ("1.jpg thumbs/1.jpg", "", Refused("no subfolder labels: 1.jpg")),
}


class Bytes(bk.sources.Records):
    suffixes = (".rec",)

    def scan(self, file):
        return [0]

    def parse(self, record):
        return record[0]


def parquet(number):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"n": [number]}), file := io.BytesIO())
    return file.getvalue()


def tfrecord(number):
    from batchkit.sources._tfrecord._framing import crc32c, masked

    parts = (1).to_bytes(8, "little"), bytes([number])
    return b"".join(part + masked(crc32c()(part)).to_bytes(4, "little") for part in parts)


def lines(number):
    return json.dumps({"n": number, "start": "2031-01-01", "target": [number]}).encode()


# The extension, the bytes of a file whose one row holds a number, and the numbers at a path.
FORMATS = {
    "JsonLines": (".jsonl", lines, lambda *a, **k: [r["n"] for r in bk.sources.JsonLines(*a, **k)]),
    "Arrow": (".parquet", parquet, lambda *a, **k: [r["n"] for r in bk.sources.Arrow(*a, **k)]),
    "Tar": (
        ".tar",
        lambda number: tar_bytes([("0.cls", b"%d" % number)]),
        lambda *a, **k: [row["cls"] for row in bk.sources.Tar(*a, **k)],
    ),
    "TFRecord": (
        ".tfrecord",
        tfrecord,
        lambda *a, **k: [row[0] for row in bk.sources.TFRecord(*a, raw=True, **k)],
    ),
    "Records": (".rec", lambda number: bytes([number]), lambda *a, **k: list(Bytes(*a, **k))),
    "Tokens": (
        ".bin",
        lambda number: np.uint16(number).tobytes(),
        lambda *a, **k: [
            row["input_ids"].item() for row in bk.sources.Tokens(*a, 1, dtype="uint16", **k)
        ],
    ),
}


def table_of(kind):
    return SHARDS | (OF_LINES if kind == "JsonLines" else OF_OTHERS)


def write(root, kinds):
    files = {
        f"Folder/{case}/{name}": b"x" for case, row in CLASSES.items() for name in row[0].split()
    }
    for kind in kinds:
        extension, content, _ = FORMATS[kind]
        for case, row in table_of(kind).items():
            for number, name in enumerate(row[0].replace("@", extension).split()):
                pack = gzip.compress if name.endswith(".gz") else bytes
                files[f"{kind}/{case}/{name}"] = pack(content(number))
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def check(kind, root, read=None, **options):
    extension, read = FORMATS[kind][0], read or FORMATS[kind][2]
    for case, (names, below, result) in table_of(kind).items():
        path, wanted = f"{root}/{kind}/{case}/{below.replace('@', extension)}", result
        if isinstance(result, Refused):
            said = re.escape(result.said.replace("@", extension))
            with pytest.raises(bk.SourceError, match=said) as error:
                read(path, **options)
            if result.gives is None:
                continue
            [path], wanted = re.findall(r"as with '(.*)'", str(error.value)), result.gives
        assert read(path, **options) == list(map(names.split().index, wanted.split())), path


def check_classes(root, **options):
    for case, (_, below, result) in CLASSES.items():
        path = f"{root}/Folder/{case}/{below}"
        if isinstance(result, Refused):
            with pytest.raises(bk.SourceError, match=result.said):
                bk.sources.Folder(path, **options)
        else:
            assert [row["label"] for row in bk.sources.Folder(path, **options)] == result, path
