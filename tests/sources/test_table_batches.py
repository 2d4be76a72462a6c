"""A batch of a table's columns is the batch that its rows give one by one, whatever their type."""

import datetime as dt
import decimal
import itertools
import random

import numpy as np
import pytest

import batchkit as bk
from batchkit._collate import _compiled
from batchkit.sources._tables import _arrow_values, _cells

pytestmark = pytest.mark.main_env("pyarrow")

ROWS = 24
WORDS = ["", "a", "naïve", "twelve bytes", "more than twelve bytes", "\0"]
RULES = [
    *(None, None, None, bk.Drop(), bk.Hash(1000), list, bk.Stack(), bk.Stack("float32")),
    *(bk.Stack(missing=gap) for gap in (0, -1, 0.5, np.nan, False, np.int8(3), [0, 1], 2**63)),
    *(bk.Stack(dtype, missing=-1) for dtype in ("float32", "float16", "int8", "uint64")),
    *(bk.Pad(), bk.Pad(-1, missing=[], lengths="n"), bk.Pad(missing=[7]), bk.Ragged("n")),
    *(bk.Pad(missing=[], dtype="float32", side="left"), bk.Ragged("n", missing=[])),
]


def leaves(pa):
    """Types, each with a function from a small number to a value."""
    start = dt.datetime(2020, 3, 29, tzinfo=dt.timezone.utc)
    return [
        *((kind, int) for kind in (pa.int8(), pa.int32(), pa.int64(), pa.uint8())),
        (pa.int64(), lambda n: -(2**60) - n),
        (pa.uint64(), lambda n: 2**64 - 1 - n),
        (pa.float16(), np.float16),
        (pa.float32(), float),
        (pa.float64(), lambda n: n / 2 or np.nan),
        (pa.bool_(), lambda n: n % 2 == 0),
        *((kind, WORDS.__getitem__) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        (pa.binary(), lambda n: b"\xff" * n),
        (pa.binary(2), lambda n: bytes([n, 0])),
        (pa.date32(), lambda n: dt.date(2020, 1, 1 + n)),
        (pa.timestamp("ms"), int),
        (pa.timestamp("us", "Europe/Oslo"), lambda n: start + dt.timedelta(hours=n)),
        (pa.time32("s"), int),
        (pa.duration("s"), int),
        (pa.decimal128(5, 1), lambda n: decimal.Decimal(n) / 2),
        (pa.null(), lambda n: None),
    ]


def draw_type(pa, rng, depth):
    """A type, and a function that draws a value of it."""
    nulls, shape = rng.choice([0, 0, 0.05, 0.4]), rng.randrange(6) if depth else 5
    if shape == 5:
        kind, of_number = rng.choice(leaves(pa))
        draw = lambda: of_number(rng.randrange(6))  # noqa: E731
        if kind in (pa.string(), pa.int32(), pa.float32()) and rng.random() < 0.5:
            kind = pa.dictionary(pa.int16(), kind)
    else:
        (inner, item), (other, part) = draw_type(pa, rng, depth - 1), draw_type(pa, rng, 0)
        lengths = rng.choice([[2], [0, 1, 2, 3], [0, 0, 0, 2]])
        kind, draw = [
            (pa.list_(inner), lambda: [item() for _ in range(rng.choice(lengths))]),
            (pa.large_list(inner), lambda: [item() for _ in range(rng.choice(lengths))]),
            (pa.list_(inner, 2), lambda: [item(), item()]),
            (pa.struct({"a": inner, "b": other}), lambda: {"a": item(), "b": part()}),
            (pa.map_(pa.string(), inner), lambda: [(w, item()) for w in WORDS[: rng.randrange(3)]]),
        ][shape]
    return kind, lambda: None if rng.random() < nulls else draw()


def draw_table(pa, rng):
    kind, draw = draw_type(pa, rng, rng.choice([0, 0, 1, 1, 2]))
    cuts = sorted(rng.sample(range(1, ROWS), rng.choice([0, 1, 7])))
    chunks = [
        pa.array([draw() for _ in range(size + 3)], kind)[3:] for size in np.diff([0, *cuts, ROWS])
    ]
    return pa.table({"x": pa.chunked_array(chunks), "id": range(ROWS)})


def shown(value):
    """Types, dtypes and bytes."""
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(key, shown(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(shown, value))
    return repr(value)


def outcome(make, *args, **options):
    try:
        return shown(make(*args, backend="numpy", **options))
    except bk.CollateError:
        return "refused"


def as_kept(rows, kind):
    """The rules that stand for a table's knowledge that lists of other than numbers are objects."""
    from batchkit.sources._tables._arrow_values import traits_of

    def walk(values, lists, path):
        if isinstance(lists, dict) and not any(value is None for value in values):
            for key, part in lists.items():
                yield from walk([value[key] for value in values], part, f"{path}.{key}")
        elif lists is True:
            yield path, bk.Keep()

    return dict(walk([row["x"] for row in rows], traits_of(kind).object_lists, "x"))


def sources_of(pa, table, rng, path):
    """A source of the table, its rows as they are read singly, and whether it knows their types."""
    from batchkit.sources._tables._arrow_values import reader

    way = rng.choice(["table", "file", "concat", "datasets"])
    if way == "datasets":
        import datasets

        try:
            dataset = datasets.Dataset(table, fingerprint="0")
        except (ValueError, TypeError, pa.ArrowException):  # It has no feature for the type.
            pass
        else:
            return dataset, [dataset[row] for row in range(ROWS)], False
    values = [reader(chunk)(row) for chunk in table["x"].chunks for row in range(len(chunk))]
    rows = [{"x": value, "id": np.int64(row)} for row, value in enumerate(values)]
    if way == "file":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
        return bk.sources.Arrow(path), rows, True
    if way == "concat":
        return bk.sources.Concat([table[:9], table[9:]]), rows, None
    return table, rows, True


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.main_env("datasets")
def test_columns_give_the_batches_of_their_rows(seed, tmp_path, monkeypatch):
    import pyarrow as pa

    if seed == 0:
        monkeypatch.setattr(_compiled, "kernel", _compiled.NO_KERNEL)
        monkeypatch.setattr(_arrow_values, "cells", _cells)
        monkeypatch.setattr(_arrow_values, "read_cells", _cells.read_cells)
    rng = random.Random(seed)
    for number in range(100):
        table = draw_table(pa, rng)
        source, rows, is_typed = sources_of(pa, table, rng, tmp_path / f"{number}.arrows")
        for rule in [bk.Keep(), *rng.sample(RULES, 6)]:
            chosen = rng.choices(range(ROWS), k=rng.choice([1, 5, 30]))
            samples, fields = [rows[row] for row in chosen], {"x": rule} if rule else {}
            kept = {} if rule else as_kept(samples, table["x"].type)
            if kept and is_typed is None:
                continue
            expected = outcome(bk.batchify, samples, fields=kept if kept and is_typed else fields)

            def first(source=source, chosen=chosen, **options):
                return next(iter(bk.Loader(source, batch_sampler=[chosen], **options)))

            assert outcome(first, fields=fields) == expected, (number, table["x"].type, rule)


def test_compiled_readers_give_what_their_twins_give_and_as_python_what_pyarrow_does(monkeypatch):
    import pyarrow as pa

    rng, either = random.Random(0), (_arrow_values.cells, _cells)
    for _ in range(500):
        kind, draw = draw_type(pa, rng, rng.randrange(4))
        array, found = pa.array([draw() for _ in range(12)], kind)[3:], []
        for cells in either:
            monkeypatch.setattr(_arrow_values, "cells", cells)
            readers = [_arrow_values.reader(array, as_python) for as_python in (False, True)]
            own, plain = (cells.read_cells(readers, np.full(9, n), np.arange(9)) for n in (0, 1))
            assert shown(plain) == shown(array.to_pylist()), kind
            found.append(shown(own))
        assert found[0] == found[1], kind


@pytest.mark.parametrize("cells", [_arrow_values.cells, _cells], ids=["compiled", "python"])
def test_readers_of_cells_refuse_what_lies_outside_their_data(cells):
    data, item = np.zeros(8, np.uint8), cells.numbers(np.arange(8), False)
    readers = [cells.coded(item, 8, np.array([code])) for code in (-1, 8, 2**63 - 1)]
    for bounds in 9, *(tuple(np.array([pair]).T) for pair in [(-1, 2), (3, 2), (0, 9), (0, 2**62)]):
        readers += [cells.strings(data, bounds, True), cells.arrays(data, bounds)]
        readers.append(cells.lists(item, 8, bounds))
    for view in (-1, 0, 0, 0), (13, 0, 1, 0), (13, 0, -1, 0), (13, 0, 0, -1), (13, 0, 0, 4):
        views = np.array(view, np.int32).view(np.uint8)
        readers.append(cells.string_views(views, [np.zeros(16, np.uint8)], False))
    for read in readers:
        with pytest.raises(ValueError, match="is said to lie"):
            cells.read_cells([read], np.zeros(1, np.int64), np.zeros(1, np.int64))
    for read in item, cells.flags((data, 60), True), cells.or_missing((data, 60), item, None):
        with pytest.raises(IndexError):
            read(8)


@pytest.mark.parametrize("cells", [_arrow_values.cells, _cells], ids=["compiled", "python"])
def test_a_small_dictionary_gives_its_text_and_nulls_however_often_it_is_read(cells, monkeypatch):
    import pyarrow as pa

    monkeypatch.setattr(_arrow_values, "cells", cells)
    codes = random.Random(0).choices([None, *range(len(WORDS) + 1)], k=500)
    array = pa.DictionaryArray.from_arrays(pa.array(codes, pa.int8()), [*WORDS, None])
    read = cells.read_cells([_arrow_values.reader(array)], np.zeros(500, int), np.arange(500))
    assert read == array.to_pylist()
    assert len(set(map(id, read))) == len(WORDS) + 1


def test_times_and_decimals_are_those_of_pyarrow_to_the_ends_of_their_range():
    import pyarrow as pa

    from batchkit.sources._tables._arrow_objects import as_objects

    def outcome(make, *args):
        try:
            return repr(make(*args))
        except (OverflowError, ValueError) as error:
            return type(error)

    zones = None, "UTC", "Europe/Oslo", "America/St_Johns", "-07:30"
    kinds = [pa.timestamp(unit, zone) for unit in ("s", "ms", "us", "ns") for zone in zones]
    kinds += [pa.duration("s"), pa.duration("us"), pa.date32()]
    kinds += [pa.decimal128(38, scale) for scale in (-3, 0, 2, 38)] + [pa.decimal256(60, 9)]
    # The clocks of Oslo go back at the fourth, and datetime ends at the fifth.
    seconds = 0, -1, -(2**31), 1_603_587_600, 253_402_300_799, -62_135_596_800
    edges = [s * unit + off for s in seconds for unit in (1, 10**3, 10**6) for off in (-1, 0, 1)]
    edges += [sign * 2**bits - off for sign in (1, -1) for bits in (31, 63, 64) for off in (0, 1)]
    for kind, number in itertools.product(kinds, edges):
        if -(2 ** (kind.bit_width - 1)) <= number < 2 ** (kind.bit_width - 1):
            data = number.to_bytes(kind.byte_width, "little", signed=True)
            array = pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(data)])
            stored = np.frombuffer(data, f"V{len(data)}")
            assert outcome(as_objects, kind, stored) == outcome(array.to_pylist), (kind, number)


def test_a_null_in_a_vector_is_noticed_beside_a_null_vector_that_has_numbers():
    import pyarrow as pa

    gaps = pa.array([True, False, False])
    vectors = pa.FixedSizeListArray.from_arrays(pa.array([1, 2, None, 4, 5, None]), 2, mask=gaps)
    (batch,) = bk.Loader(pa.table({"x": vectors}), 3, fields={"x": bk.Keep()}, backend="numpy")
    assert batch["x"] == [None, [None, 4], [5, None]]


@pytest.mark.parametrize("rule", [None, bk.Stack(), bk.Keep(), bk.Pad(), bk.Ragged()], ids=repr)
def test_a_field_shares_nothing_with_the_buffer_that_read_refills(rule):
    class Refills(bk.sources.Source):
        buffer = np.zeros((2, 1))

        def __len__(self):
            return 4

        def read(self, rows, empty):
            self.buffer[:, 0] = rows
            return {"x": self.buffer}

    batches = list(bk.Loader(Refills(), 2, fields=rule and {"x": rule}, backend="numpy"))
    assert [np.ravel(batch["x"]).tolist() for batch in batches] == [[0, 1], [2, 3]]


CLICKS = [
    {
        "I1": None if row % 5 == 0 else row,
        "C1": None if row % 7 == 0 else f"é{row % 40}",
        "C2": None if row % 3 == 0 else row % 11,
        "K1": row,
    }
    for row in range(600)
]
CLICK_RULES = {"I*": bk.Stack("float32", missing=0), "C*": bk.Hash(10**6), "K*": bk.Keep()}


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    import datasets
    import polars
    import pyarrow as pa
    import pyarrow.parquet as pq

    table, path = pa.Table.from_pylist(CLICKS), tmp_path_factory.mktemp("clicks") / "0.parquet"
    pq.write_table(table, path, row_group_size=250)
    return {
        "list": CLICKS,
        "stream": Again(),
        "parquet": bk.sources.Arrow(path),
        "concat": bk.sources.Concat(
            [bk.sources.Subset(bk.sources.Arrow(path), range(99)), table[99:]]
        ),
        "pandas": table.to_pandas().astype({"I1": "Int64", "C1": "category"}),
        "polars": polars.from_arrow(table),
        "datasets": datasets.Dataset(table, fingerprint="0"),
    }


class Again:
    def __iter__(self):
        return iter(CLICKS)


@pytest.mark.parametrize(
    "options",
    [{}, {"transform": dict}, {"transform": bk.transforms.Filter(bool)}, {"num_workers": 1}],
    ids=["plain", "map", "filter", "worker"],
)
@pytest.mark.main_env("datasets", "polars")
def test_hashes_and_patterns_give_one_result_on_every_source_and_route(clicks, options):
    expected = [
        bk.batchify(CLICKS[at : at + 300], fields=CLICK_RULES, backend="numpy") for at in (0, 300)
    ]
    for name, source in clicks.items():
        if name == "polars" and "transform" in options:  # A transform gets its rows as frames.
            continue
        with bk.Loader(source, 300, fields=CLICK_RULES, backend="numpy", **options) as loader:
            for batch, wanted in zip(loader, expected, strict=True):
                for key in "I1", "C1", "C2":
                    assert shown(batch[key]) == shown(wanted[key]), name
                assert batch["K1"] == wanted["K1"]
                assert type(batch["K1"][0]) is int or name not in ("list", "stream")


def test_a_concat_may_read_twice_from_a_source_that_refills_its_arrays():
    class Refills(bk.sources.Source):
        buffer = np.zeros((4, 1))

        def __len__(self):
            return 2

        def read(self, rows, empty):
            self.buffer[: len(rows), 0] = rows
            return {"x": list(self.buffer[: len(rows)])}

    twice = bk.sources.Concat([source := Refills(), source])
    (batch,) = bk.Loader(twice, batch_sampler=[[0, 3]], backend="numpy")
    assert batch["x"].tolist() == [[0], [1]]


@pytest.mark.parametrize("size", [8, 300])
def test_text_that_cannot_be_decoded_is_not_hashed_but_named_and_skipped(tmp_path, size):
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = pa.array([b"\xff" if row == 5 else b"a" for row in range(size)]).view(pa.string())
    pq.write_table(pa.table({"x": text}), tmp_path / "0.parquet")
    source, fields = bk.sources.Arrow(tmp_path), {"x": bk.Hash(10)}
    with pytest.raises(bk.BatchkitError, match=r"0\.parquet, row 5"):
        list(bk.Loader(source, size, fields=fields))
    (batch,) = bk.Loader(source, size, fields=fields, max_errors=1)
    assert batch.indices.tolist() == [row for row in range(size) if row != 5]


@pytest.mark.parametrize(
    "combine", [bk.sources.Concat, lambda parts: bk.sources.Mix(parts, [1] * 3)]
)
def test_tables_that_differ_in_dtypes_and_nulls_combine_as_their_rows_do(combine):
    import pyarrow as pa

    parts = [
        pa.table({"x": pa.array([1, None, 3], pa.int8()), "y": [0.5, None, 2], "s": list("abc")}),
        pa.table({"x": [2**40, 5], "y": [1, 2], "s": [None, "e"]}),
        pa.table({"x": pa.array([6], pa.uint8()), "y": [3], "s": ["f"]}),
    ]
    source = combine(parts)
    for rule in bk.Stack(missing=0), bk.Keep(), list:
        options = {"fields": {"x": rule, "y": rule, "s": bk.Hash(99)}, "backend": "numpy"}
        by_rows = bk.Loader(source, 5, transform=dict, **options)
        for batch, wanted in zip(bk.Loader(source, 5, **options), by_rows, strict=True):
            assert shown(dict(batch)) == shown(dict(wanted))
    assert source.fingerprint() == combine(parts).fingerprint()


def test_lists_of_text_that_pandas_holds_as_arrays_are_kept_in_every_batch():
    import pyarrow as pa

    words = [["a"], ["b"], ["c", None], []]
    frame = pa.table({"x": words}).to_pandas()
    cells = [cell for batch in bk.Loader(frame, 2, backend="numpy") for cell in [batch["x"]]]
    assert [type(cell) for cell in cells] == [list, list]
    assert [row.tolist() for cell in cells for row in cell] == words
    cells[0][0][0] = "changed"
    assert frame["x"][0][0] == "a"


def test_a_function_that_changes_its_values_leaves_the_table_as_it_was():
    import pyarrow as pa

    def doubled(rows):
        for row in rows:
            row *= 2
        return rows

    table = pa.table({"x": [[1], [2, 3]], "s": [["a"], []]})
    fields = {"x": doubled, "s": doubled}
    for batch in bk.Loader(table, batch_sampler=[[0, 0, 1, 0]] * 2, fields=fields, backend="numpy"):
        assert [row.tolist() for row in batch["x"]] == [[2], [2], [4, 6], [2]]
        assert batch["s"] == [["a", "a"], ["a", "a"], [], ["a", "a"]]


@pytest.mark.main_env("datasets", "polars")
def test_loaders_with_other_rules_on_one_file_each_get_their_own_values(clicks):
    for rule in bk.Hash(10), bk.Hash(2**40), bk.Keep(), bk.Hash(10):
        options = {"fields": {"C1": rule, "*": bk.Drop()}, "backend": "numpy"}
        (batch,) = bk.Loader(clicks["parquet"], len(CLICKS), **options)
        assert shown(batch["C1"]) == shown(bk.batchify(CLICKS, **options)["C1"])
