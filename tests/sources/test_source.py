"""A user's subclass of bk.sources.Source."""

import random

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Concat, Source, Subset
from tests.support import everything, plain


class Reads(Source):
    def __init__(self, function, length=6):
        self.function, self.length = function, length
        # Names that a user may well choose must not be in the base's way.

    def __len__(self):
        return self.length

    def read(self, rows, empty):
        return self.function(rows, empty)


def squares(rows, empty):
    x = np.square(rows, out=empty(len(rows), "int64"))
    return {"x": x, "meta": {"name": [f"r{row}" for row in rows], "pair": (rows / 2, rows > 2)}}


def batches(source, size=4, **options):
    return list(bk.Loader(source, size, backend="numpy", **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1},
        {"transform": dict},
        {"fields": {"x": bk.Stack("i1")}},
        {"pad_last": True},
    ],
)
def test_batches_are_those_of_its_rows(options):
    source = Reads(squares)
    assert source[-1] == {"x": 25, "meta": {"name": "r5", "pair": (2.5, True)}}
    found, expected = (batches(rows, shuffle=True, **options) for rows in (source, list(source)))
    assert list(map(everything, found)) == list(map(everything, expected))
    with pytest.raises(IndexError):
        source[6]


def test_memory_from_empty_is_the_batchs_and_any_other_is_copied():
    made, buffer = [], np.zeros(3, np.int64)

    def read(rows, empty):
        made.append(empty((len(rows), 2), np.float32))
        made[-1][:] = 1
        buffer[: len(rows)] = rows
        rows[:] = 0
        return made[-1], buffer[: len(rows)]

    first, second = batches(Reads(read), 3)
    assert np.shares_memory(first[0], made[0])
    assert (first[1].tolist(), second[1].tolist()) == ([0, 1, 2], [3, 4, 5])
    assert second.indices.tolist() == [3, 4, 5]
    (joined,) = batches(Concat([Subset(Reads(read), [4, 5]), Reads(read, 1)]))
    assert joined[1].tolist() == [4, 5, 0]


def test_a_read_that_raises_is_repeated_by_rows_to_find_the_bad_one():
    source = Reads(lambda rows, empty: {"x": [6 // (row - 2) for row in rows.tolist()]})
    with pytest.raises(bk.SampleError, match=r"row 2 failed: ZeroDivisionError"):
        batches(source)
    assert [b.indices.tolist() for b in batches(source, max_errors=1)] == [[0, 1, 3], [4, 5]]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda rows, empty: {"x": rows[1:]}, r"column 'x', \d entries for \d rows"),
        (lambda rows, empty: {"x": {"y": 3}}, "column 'x.y', a int"),
        (lambda rows, empty: {"x": np.array(3)}, "a single value"),
        (lambda rows, empty: [{"x": row} for row in rows], "a list.\nReturn a dict or a tuple"),
        (lambda rows, empty: rows, "a numpy.ndarray.\nReturn a dict or a tuple"),
        (lambda rows, empty: None, "returned None"),
        (lambda rows, empty: {}, "no columns"),
        (lambda rows, empty: {"x": tuple(map(str, rows))}, r"'x', a tuple.\n.*as a list"),
        (lambda rows, empty: {"x": bk.rng().random(len(rows))}, r"bk.rng\(\).*\n.*transform"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"transform": dict}])
def test_a_misused_read_is_named(read, message, options):
    with pytest.raises(bk.SourceError, match=f"Reads.read .*{message}|Reads.read {message}"):
        batches(Reads(read), **options)


@pytest.mark.parametrize("options", [{"transform": dict}, {"shuffle_window": 2, "num_workers": 1}])
def test_max_errors_does_not_skip_the_rows_of_a_misused_read(options):
    class Drawing(Source):
        def __len__(self):
            return 4

        def read(self, rows, empty):
            return {"x": bk.rng().random(len(rows))}

    with pytest.raises(bk.SourceError, match=r"called bk.rng"):
        batches(Drawing(), max_errors=9, **options)


def test_a_read_that_is_wrong_only_for_whole_batches_is_not_hidden():
    with pytest.raises(bk.SourceError, match="1 entries for 4 rows"):
        batches(Reads(lambda rows, empty: {"x": rows[:1]}))


def test_the_global_generators_are_seeded_for_read():
    source = Reads(lambda rows, empty: {"x": [random.random() for _ in rows]})
    assert plain(batches(source)) == plain(batches(source, num_workers=1))


def test_the_fingerprint_guards_a_state():
    class Versioned(Reads):
        def fingerprint(self):
            return self.function

    assert bk.Loader(Reads(squares)).state_dict()["source"] == "Reads"
    state = bk.Loader(Versioned("v1")).state_dict()
    bk.Loader(Versioned("v1")).load_state_dict(state)
    with pytest.raises(bk.StateError):
        bk.Loader(Versioned("v2")).load_state_dict(state)
    with pytest.raises(bk.SourceError, match="not text"):
        bk.Loader(Versioned(1)).state_dict()


def test_a_subclass_of_a_built_in_source_keeps_its_rows_and_its_own_names():
    class Doubled(Subset):
        def __getitem__(self, row):
            return self.read(row)

        def read(self, row):
            return 2 * super().__getitem__(row)

        def fingerprint(self, row):
            raise AssertionError

    source, whole = Doubled(np.arange(4), [3, 1]), Subset(np.arange(4), [3, 1])
    assert plain(batches(source)) == plain(batches(Concat([source]))) == [[6, 2]]
    assert bk.Loader(source).state_dict()["source"] == whole.fingerprint()
    with pytest.raises(TypeError, match=r"Subclass bk\.sources\.Source"):
        type("Ignored", (Subset,), {"read": lambda self, rows, empty: None})


def test_a_built_in_source_has_read_too():
    for rows in {"x": np.arange(3), "y": list("abc")}, [{"x": x, "y": "abc"[x]} for x in range(3)]:
        assert plain(Concat([rows]).read(np.array([2, 0]), np.empty)) == {
            "x": [2, 0],
            "y": ["c", "a"],
        }


@pytest.mark.main_env("scipy")
@pytest.mark.parametrize("name", ["csr_matrix", "csr_array", "coo_matrix"])
def test_a_sparse_matrix_is_refused_with_a_way_that_works(name):
    import scipy.sparse

    matrix = getattr(scipy.sparse, name)(np.eye(3))
    for source in matrix, {"x": matrix}:
        with pytest.raises(bk.SourceError, match=r"sparse.*\n.*matrix\[rows\]\.toarray\(\)"):
            bk.Loader(source)
    source = Reads(lambda rows, empty: {"x": matrix.tocsr()[rows].toarray()}, 3)
    assert plain(batches(source)) == [{"x": np.eye(3).tolist()}]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_memory_that_read_keeps_cannot_overwrite_an_earlier_batch(options):
    kept = []

    def reuses(rows, empty):
        kept.append(empty(len(rows), "int64"))
        kept[0][:] = rows
        return {"x": kept[0]}

    with bk.Loader(Reads(reuses), 3, backend="numpy", **options) as loader:
        first = next(steps := iter(loader))
        with pytest.raises(bk.SampleError, match="read-only"):
            next(steps)
    assert first["x"].tolist() == [0, 1, 2]
    assert first["x"].flags.writeable


def test_arrays_in_a_list_may_be_views_on_a_buffer_that_read_refills():
    buffer = np.zeros((32, 1), np.int64)

    def refills(rows, empty):
        buffer[: len(rows), 0] = rows
        return {"x": list(buffer[: len(rows)])}

    for batch in batches(Reads(refills, 70), shuffle_window=70):
        assert batch["x"].ravel().tolist() == batch.indices.tolist()
