"""A folder of cached rows opens at once only if nothing that decides its rows has changed."""

import json
import os
import random
import sys
import threading
import types

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Cached, Concat, Folder, JsonLines, Subset
from tests.support import Rows, run_python


@pytest.fixture
def compares(tmp_path, capfd, monkeypatch):
    """Opens the folder, and says whether its rows were made again for that."""
    monkeypatch.chdir(tmp_path)

    def open_folder(source, transform=None, **options):
        capfd.readouterr()
        Cached(source, transform, path="cached", **options)
        return "Comparing" in capfd.readouterr().err

    return open_folder


def program(text, monkeypatch):
    """The ``make`` of a module of the user's."""
    module = types.ModuleType("users_code")
    monkeypatch.setitem(sys.modules, "users_code", module)
    exec(f"import dataclasses, functools, os, types\nimport numpy as np\n{text}", vars(module))
    return module.make


@pytest.mark.parametrize(
    "text",
    [
        "make = lambda row: min(row, LIMIT)",
        "most = LIMIT\nmake = lambda row: min(row, most)",
        "most = LIMIT\nmake = lambda row: [min(row, most) for _ in 'a'][0]",
        "make = (lambda most: lambda row: min(row, most))(LIMIT)",
        "def make(row, most=LIMIT): return min(row, most)",
        "def make(row, *, most=LIMIT): return min(row, most)",
        "make = functools.partial(min, LIMIT)",
        "def cut(row): return LIMIT if row > LIMIT else row\nmake = lambda row: cut(row)",
        "@functools.cache\ndef make(row): return min(row, LIMIT)",
        "table = np.arange(99).clip(0, LIMIT)\nmake = lambda row: int(table[row])",
        "from numpy import minimum\nmake = lambda row: int(minimum(row, LIMIT))",
        "kept = set(range(LIMIT))\nmake = lambda row: row if row in kept else len(kept)",
        "utils = types.ModuleType('utils')\nutils.a = LIMIT\nmake = lambda row: min(row, utils.a)",
        "u = types.ModuleType('u')\nu.a = LIMIT\nmake = lambda row: min(row, getattr(u, 'a'))",
        "os.environ['MOST'] = 'LIMIT'\nmake = lambda row: min(row, int(os.environ['MOST']))",
        "@dataclasses.dataclass\nclass Cut:\n most: int\n"
        " def __call__(self, row): return min(row, self.most)\nmake = Cut(LIMIT)",
        "class Base:\n @property\n def most(self): return LIMIT\nclass Cut(Base):\n"
        " def cut(self, row): return min(row, self.most)\nmake = Cut().cut",
    ],
)
def test_all_that_a_transform_uses_is_in_its_key(text, compares, monkeypatch):
    def make(limit, before=""):
        return program(before + text.replace("LIMIT", str(limit)), monkeypatch)

    monkeypatch.setenv("MOST", "")
    compares(range(99), make(90))
    assert not compares(range(99), make(90, "# Lines that change nothing.\nunused = 1\n"))
    with pytest.raises(bk.SourceError, match="row 91 of the source, the sample was 90, and is 91"):
        compares(range(99), make(95))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_harmless_change_is_compared_once(workers, compares):
    compares(range(70), lambda row: {"n": {row + 8, 0}})
    assert compares(range(70), other := lambda row: {"n": {0, 8 + row}}, num_workers=workers)
    assert not compares(range(70), other)
    assert not compares(range(70), lambda row: {"n": {row + 8, 0}})


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"a": {"x": np.zeros(3, "i2")}}, r"'a.x' was int16 \(2,\), and is int16 \(3,\)"),
        ({"a": {"x": np.ones(2, "i2")}}, "'a.x' has other values"),
        ({"a": {"y": 1}}, r"'a' had the fields \['x'\], and has \['y'\]"),
    ],
)
def test_the_field_that_differs_is_named(new, message, compares):
    rows = [{"a": {"x": np.zeros(2, "i2")}}] * 200
    compares(rows)
    with pytest.raises(bk.SourceError, match=f"row 150 of the source, field {message}"):
        compares([*rows[:150], new, *rows[151:]], num_workers=1)


def read_named(row, folder="files"):
    with open(os.path.join(folder, f"{row}.jsonl")) as file:
        return file.read()


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Folder("files"),),
        lambda: (JsonLines("files"),),
        lambda: (Subset(Concat([range(2), JsonLines("files")]), [3]),),
        lambda: (["files/0.jsonl", "files/1.jsonl"], lambda path: np.loadtxt(path)),
        lambda: (range(2), read_named),
        lambda: (range(2), lambda row: np.loadtxt(f"files/{row}.jsonl")),
        lambda: (range(2), (lambda lines: lambda row: lines[row])(JsonLines("files"))),
    ],
)
def test_a_replaced_file_is_noticed_though_it_has_the_same_size_and_time(make, compares, tmp_path):
    (tmp_path / "files").mkdir()
    for name, text in ("files/0.jsonl", "1"), ("files/1.jsonl", "2"), ("new", "3"):
        (tmp_path / name).write_text(f"{text}\n")
        os.utime(name, (5, 5))
    compares(*make())
    assert not compares(*make())
    os.replace("new", "files/1.jsonl")
    with pytest.raises(bk.SourceError, match="another source"):
        compares(*make())


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        (range(1), "make = lambda row: np.loadtxt('words')"),
        (["words"], "make = lambda row: np.loadtxt(f'{row}.txt')"),
        (["a"], "roots = {'x': 'files'}\nmake = lambda r: np.loadtxt(roots['x'] + f'/{r}.txt')"),
        (["files/a.jpg"], "make = lambda row: np.loadtxt(row.replace('.jpg', '.txt'))"),
        ({"path": np.array(["files/a.txt"])}, "make = lambda row: np.loadtxt(str(row['path']))"),
        (range(1), "NAME = 'MOST'\nmake = lambda row: os.environ[NAME]"),
    ],
)
def test_what_a_transform_reads_by_a_roundabout_name_is_noticed(
    rows, text, compares, tmp_path, monkeypatch
):
    def write(value):
        monkeypatch.setenv("MOST", value)
        for name in "words", "words.txt", "files/a.txt":
            (tmp_path / name).write_text(value)

    (tmp_path / "files").mkdir()
    (tmp_path / "files/a.jpg").touch()
    write("1")
    compares(rows, program(text, monkeypatch))
    write("22")
    with pytest.raises(bk.SourceError, match="another source"):
        compares(rows, program(text, monkeypatch))


def test_a_log_beside_a_named_file_leaves_the_key(compares, tmp_path, monkeypatch):
    make = program("make = lambda row: np.loadtxt('files/a.txt')", monkeypatch)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a.txt").write_text("1")
    compares(range(1), make)
    (tmp_path / "files/log").touch()
    assert not compares(range(1), make)


def test_folders_beside_the_files_that_they_read_come_to_open_at_once(compares, tmp_path, capfd):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/0.jsonl").write_text("1")
    for _ in range(3):
        capfd.readouterr()
        for name in "ab":
            Cached(range(1), read_named, path=f"files/{name}")
    assert not capfd.readouterr().err


def test_what_cannot_be_hashed_is_compared_every_time_unless_it_has_a_version(compares, caplog):
    lock = threading.Lock()
    for make in (
        lambda: (Rows(9, int), None),
        lambda: (iter(range(9)), None),
        lambda: (range(9), lambda row: lock and row),
        lambda: (range(9), lambda row: eval("row")),
    ):
        compares(*make())
        caplog.clear()
        assert compares(*make())
        assert "pass version='1'" in caplog.text
    assert compares(Rows(9, int), version="1")
    assert not compares(Rows(9, int), str, version="1")
    with pytest.raises(bk.SourceError, match="was 0, and is '0'"):
        compares(Rows(9, int), str, version="2")
    with pytest.raises(bk.SourceError, match="had 9 rows, and has 10"):
        compares(Rows(10, int), version="1")


def test_a_folder_that_cannot_be_written_is_compared_and_opens(compares, tmp_path):
    compares(range(9))
    # Permissions would not hold the superuser.
    for name in "manifest.json.part", "writing.lock":
        (tmp_path / "cached" / name).unlink(missing_ok=True)
        (tmp_path / "cached" / name).mkdir()
        assert compares(range(9), int)
    assert not compares(range(9))


def test_an_interrupted_build_does_not_go_on_to_rows_of_another_kind(compares):
    with pytest.raises(bk.SampleError):
        compares(range(200), lambda row: min(row, 90) if row < 150 else 1 / 0)
    with pytest.raises(bk.SourceError, match="row 91"):
        compares(range(200), lambda row: min(row, 95))


@pytest.mark.parametrize("seed", [None, 3])
def test_the_draws_of_held_generators_compare_equal(seed, compares):
    def make(seed=seed):
        one, other = np.random.default_rng(seed), random.Random(seed)
        return lambda row: (one.random(), other.random())

    compares(range(150), make(), num_workers=2)
    assert len(np.unique(list(Cached(None, path="cached")))) == 300
    assert not compares(range(150), make())
    assert compares(iter(range(150)), make())
    with pytest.raises(bk.SourceError, match="row 0"):
        compares(range(150), make(4))
    assert list(Cached(range(9), make())) == list(Cached(range(9), make()))


def test_a_version_opens_an_old_folder_whose_draws_cannot_be_made_again(compares, tmp_path):
    draws, path = np.random.default_rng(0), tmp_path / "cached/manifest.json"
    compares(np.random.default_rng(0).random(9).tolist())
    manifest = {**json.loads(path.read_text()), "version": 1}
    del manifest["keys"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(bk.SourceError, match="row 0"):
        compares(range(9), version="1")
    with pytest.raises(bk.SourceError, match="pass version='1' to open it"):
        compares(range(9), lambda row: draws.random())
    assert not compares(range(9), lambda row: draws.random(), version="1")
    with pytest.raises(bk.SourceError, match="row 0"):
        compares(range(9), lambda row: draws.random(), version="2")


PROGRAM = """
import argparse, collections, dataclasses, enum, functools, logging, pathlib, random, re, sys
import datasets, numpy as np, pandas as pd, pyarrow as pa, pyarrow.parquet as pq, torch
import batchkit as bk
from batchkit.sources import Arrow, Cached, Mix
from random import choice
from transformers import AutoTokenizer

log, SPACES, STOP = logging.getLogger("mine"), re.compile(r"\\s+"), {"a", "the", "of", "and"}
args = argparse.Namespace(most=8, out=pathlib.Path("."))
Side, Pair = enum.Enum("Side", "LEFT RIGHT"), collections.namedtuple("Pair", "a b")
tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
torch.manual_seed(0)

@dataclasses.dataclass
class Clean:
    side: Side = Side.LEFT
    draws: random.Random = dataclasses.field(default_factory=random.Random)

    def __call__(self, row):
        import json
        log.debug(json.dumps(Pair(self.draws.random(), choice("ab"))))
        words = [word for word in SPACES.split(row["text"]) if word not in STOP | {"x", "y"}]
        return {"text": " ".join(words)}

class Embed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 2)

    @torch.no_grad()
    def forward(self, row):
        ids = tokenizer(row["text"], truncation=True, max_length=args.most)["input_ids"]
        return {**row, "x": self.layer(torch.tensor([float(len(ids))]))}

columns = {"text": ["to be", "the end"], "n": [1.5, None]}
if not pathlib.Path("a.parquet").exists():
    pq.write_table(pa.table(columns), "a.parquet")
    datasets.Dataset.from_dict(columns).save_to_disk("hub")
vocab = bk.text.Vocab.build(columns["text"])
chain = bk.transforms.Map(Clean()) + Embed() + bk.text.Encode(vocab)
sources = [
    columns, pd.DataFrame(columns), pa.table(columns), Arrow("a.parquet"), Cached(columns),
    datasets.Dataset.from_dict(columns), datasets.load_from_disk("hub").select([1, 0]),
    Mix([columns, columns], [1, 2]), torch.utils.data.Subset([{"text": "a"}], [0]),
]
for at, source in enumerate(sources):
    print("source", at, file=sys.stderr)
    Cached(source, chain, path=f"cached-{at}")
Cached(Cached(None, path="cached-0"), path="again")
"""


@pytest.mark.main_env
def test_an_ordinary_program_has_the_same_keys_in_a_new_process(tmp_path):
    for seed in "12":
        errors = run_python(PROGRAM, cwd=tmp_path, env={"PYTHONHASHSEED": seed}).stderr
    assert "Comparing" not in errors and "Caching" not in errors, errors
