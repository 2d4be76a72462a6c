"""The compiled walks over samples, against those in Python."""

import collections
import datetime as dt
import random
import subprocess
import sys

import msgpack
import numpy as np

import batchkit as bk
from batchkit._core import _tree
from batchkit.serde import _decoder, _encoder
from batchkit.serde._classes import ClassList
from batchkit.serde._wire import WireDecoder, WireEncoder

Pair = collections.namedtuple("Pair", "left right")
ATOMS = [None, True, -33, 128, 2**16, 2**64 - 1, -(2**63), 0.5, "", "tuple", "é" * 40, b"a"]
OTHERS = [2**64, "\ud800", dt.date(2031, 1, 2), np.arange(2), {1: [2]}, collections.UserDict(a=[1])]


def generated(draw, others, depth=4):
    if not depth or draw.random() < 0.2:
        return draw.choice(others if draw.random() < 0.1 else ATOMS)
    parts = [generated(draw, others, depth - 1) for _ in range(draw.randrange(4))]
    return draw.choice([parts, parts, dict(zip(["a", "", "b.c"], parts)), tuple(parts)])


def trees(others=OTHERS):
    draw = random.Random(0)
    return [generated(draw, others) for _ in range(500)]


def test_leaves_get_the_same_paths_without_the_kernel(monkeypatch):
    compiled, values = _tree.map_leaves, trees([*OTHERS, Pair([np.ones(1)], 2)])
    mapped = [compiled(lambda _, path: path, tree, "top") for tree in values]
    monkeypatch.setattr(_tree, "map_leaves", _tree._plain_map_leaves)
    assert [_tree.map_leaves(lambda _, path: path, tree, "top") for tree in values] == mapped


def test_endless_nesting_is_an_error_under_a_raised_recursion_limit():
    program = """if True:
        import collections, sys, threading, numpy as np, batchkit as bk

        def collate(value):
            value["self"] = value
            try:
                list(bk.Loader([{"a": value}], 1, fields={"a": bk.Keep()}))
            except bk.CollateError as error:
                print(error)

        # Python 3.10 itself needs the C stack for each call.
        threading.stack_size(2**19 if sys.version_info >= (3, 11) else 2**23)
        sys.setrecursionlimit(8000)
        for value in {}, {"array": np.ones(1)}, collections.OrderedDict():
            thread = threading.Thread(target=collate, args=[value])
            thread.start()
            thread.join()
        sys.setrecursionlimit(10**7)
        try:
            bk.serde.loads(bytes([0x91]) * 10**7)
        except bk.SerdeError as error:
            print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.count("contains itself") == 4


def test_leaves_far_down_get_their_paths():
    tree = np.ones(1)
    for _ in range(60):
        tree = {"a": [tree]}
    mapped = _tree.map_leaves(lambda _, path: path, tree)
    for _ in range(60):
        [mapped] = mapped["a"]
    assert mapped == ".".join(["a.0"] * 60)


def test_the_same_values_count_as_plain_without_the_kernel():
    for tree in trees():
        for levels in 100, 2:
            assert _tree.is_json_like(tree, levels) == _tree._plain_is_json_like(tree, levels)


def test_serde_gives_the_same_by_its_short_ways(monkeypatch):
    def there_and_back():
        documents = list(map(bk.serde.dumps, trees()))
        return documents, [ascii(bk.serde.loads(data, "numpy")) for data in documents]

    found = there_and_back()
    for module in _encoder, _decoder:
        monkeypatch.setattr(module, "_COMPILED", False)
        monkeypatch.setattr(module, "is_json_like", lambda *args: False)
    assert there_and_back() == found


def test_changing_kept_values_leaves_the_source_as_it_was(backend):
    rows = [{"turns": [{"spans": ([0, 1],)}, {"words": ["a"]}]}]
    [batch] = bk.Loader(rows, 1, fields={"turns": bk.Keep()}, backend=backend)
    [[first, second]] = batch["turns"]
    first["spans"][0].clear()
    second["words"].clear()
    assert rows == [{"turns": [{"spans": ([0, 1],)}, {"words": ["a"]}]}]


def test_a_worker_sends_the_values_that_serde_would_store():
    classes, values = (
        ClassList(),
        trees([*OTHERS, msgpack.Timestamp(1, 2), msgpack.ExtType(3, b"")]),
    )
    sent = WireDecoder(classes).read(WireEncoder(classes, allow_pickle=True).dumps(values))
    assert ascii(sent) == ascii(bk.serde.loads(bk.serde.dumps(values), "numpy"))
