"""An error names the field and the source rows, and says how to mend it."""

import collections

import numpy as np
import pytest

import batchkit as bk
from batchkit._collate._collation import Collation
from batchkit._memory._arena import HEAP

pytestmark = pytest.mark.usefixtures("each_path")

Pair = collections.namedtuple("Pair", "x y")
KEEP = "To get a list of the values, pass fields={'a.x': bk.Keep()}."
PAD = "To pad it, pass fields={'a.x': bk.Pad()}."
PAD_BOTH = f"To pad it, pass fields={{'a.x': bk.Pad(axis=(0, 1))}}. {KEEP}"
FILL = (
    "To fill the gaps, pass fields={'a.x': bk.Stack(missing=0)}. "
    "For rows of several lengths, use bk.Pad(missing=[])."
)
ROUND = "Give all values one dtype, or to allow rounding, pass fields={'a.x': bk.Stack(dtype=...)}."
ASK = "Ask for a dtype that holds it."


def message(values, rule=None, error=bk.CollateError):
    collation = Collation({} if rule is None else {"a.x": rule}, HEAP, [41, 7, 9][: len(values)])
    with pytest.raises(error) as caught:
        collation.of_samples([{"a": {"x": value}} for value in values])
    return str(caught.value)


@pytest.mark.parametrize(
    ("values", "what", "mend"),
    [
        ([np.zeros(2), np.zeros(5)], "has shape (2,) in row 41 but (5,) in row 7", PAD),
        ([[1], [2], [3, 4]], "has shape (1,) in row 41 but (2,) in row 9", PAD),
        ([[], [[1, 2]]], "has shape (0,) in row 41 but (1, 2) in row 7", PAD),
        ([np.eye(2), np.eye(3)], "has shape (2, 2) in row 41 but (3, 3) in row 7", PAD_BOTH),
        ([1, [1]], "has shape () in row 41 but (1,) in row 7", KEEP),
        ([1, None], "holds numbers in row 41 but None in row 7", f"{FILL} {KEEP}"),
        (["1", 1], "holds a str in row 41 but numbers in row 7", KEEP),
        (
            [[1], ["a"]],
            "holds numbers in row 41 but a list that is not all numbers in row 7",
            KEEP,
        ),
        ([{}, ()], "holds a mapping in row 41 but a tuple in row 7", KEEP),
        ([(1,), (1, 2)], "has length 2 in row 7 but 1 in row 41", KEEP),
        ([[{}], []], "has length 1 in row 41 but 0 in row 7", KEEP),
        (
            [[[1], [2]], [[1], [2, 3]]],
            "has inner lists of unequal shape in row 7, so it is not an array",
            KEEP,
        ),
        (
            [np.array([1]), np.array([1.0]), np.array(["a"])],
            "has dtype int64 in row 41 but <U1 in row 9",
            f"No dtype holds them all. {KEEP}",
        ),
        (
            [0.5, 2**53 + 1],
            "mixes dtypes that promote to float64, but holds 9007199254740993 in row 7, which "
            "float64 cannot hold",
            ROUND,
        ),
        (
            [np.uint64(2**64 - 1), -1],
            "mixes dtypes that promote to float64, but holds 18446744073709551615 in row 41, which "
            "float64 cannot hold",
            ROUND,
        ),
        (
            [1, 2**63],
            "holds an integer of 64 bits in row 7, too large for int64",
            f"If uint64 holds them all, pass fields={{'a.x': bk.Stack(dtype=np.uint64)}}. {KEEP}",
        ),
    ],
)
def test_rows_that_do_not_fit_together(values, what, mend):
    assert message(values) == f"field 'a.x' {what}.\n{mend}"


@pytest.mark.parametrize(
    ("rule", "values", "what", "mend"),
    [
        (bk.Stack("uint8"), [1, 256], "holds 256 in row 7, which uint8 cannot hold", ASK),
        (bk.Stack("uint64"), [1, -1], "holds -1 in row 7, which uint64 cannot hold", ASK),
        (bk.Stack("int32"), [1, 1.5], "holds 1.5 in row 7, which int32 cannot hold", ASK),
        (bk.Stack("int64"), [np.nan], "holds nan in row 41, which int64 cannot hold", ASK),
        (bk.Stack("float16"), [1e5], "holds 100000.0 in row 41, which float16 cannot hold", ASK),
        (bk.Stack("float32"), [1j], "holds 1j in row 41, which float32 cannot hold", ASK),
        (bk.Pad(dtype="int8"), [[1], [200]], "holds 200 in row 7, which int8 cannot hold", ASK),
        (bk.Stack(), [1, "a"], "holds a str in row 7, where numbers are needed", KEEP),
        (
            bk.Stack("float32"),
            [np.array("a")],
            "has dtype <U1 in row 41, which cannot be cast to float32",
            KEEP,
        ),
        (
            bk.Pad(length=2),
            [[1], [1, 2, 3]],
            "has length 3 in row 7, more than length=2",
            "Raise the length, or to cut the row, pass Pad truncate=True.",
        ),
        (
            bk.Pad(-1),
            [np.zeros(1, np.uint8)],
            "has dtype uint8, which cannot hold the padding value -1",
            "Pass Pad another value, or a dtype= that holds it.",
        ),
        (
            bk.Pad(),
            [[1], 2],
            "is a single value in row 7, and has no axis to extend",
            "Give every row a list or an array.",
        ),
        (
            bk.Ragged(),
            [np.eye(2), np.eye(3)],
            "has shape (2, 2) in row 41 but (3, 3) in row 7",
            f"Only the first axis may differ. {PAD_BOTH}",
        ),
        (
            bk.Pad(mask="x"),
            [[1]],
            "is to add the field 'x', but there is one already",
            "Choose another name, or drop the old one with {'a.x': bk.Drop()}.",
        ),
    ],
)
def test_rows_that_do_not_fit_their_rule(rule, values, what, mend):
    assert message(values, rule) == f"field 'a.x' {what}.\n{mend}"


def test_missing_key_is_named_whichever_row_lacks_it():
    assert message([{"k": 1}, {"k": 1, "z": 2}]) == (
        "field 'a.x.z' is in row 7 but not in row 41, which has the keys ['k'].\n"
        "Give every sample the same keys, or to leave it out, pass fields={'a.x.z': bk.Drop()}. "
        + FILL.replace("a.x", "a.x.z")
    )
    assert "'a.x.k' is in row 41 but not in row 7" in message([{"k": 1}, {"z": 2}])


def test_date_that_a_finer_unit_cannot_hold_is_an_error():
    assert "in row 41" in message([np.datetime64("3000-01-01"), np.datetime64(1, "ns")])


def test_one_long_row_among_many_short_ones_is_an_error_not_an_allocation():
    with pytest.raises(bk.CollateError, match=r"\(1000000,\) in row 0 but \(1,\) in row 1"):
        bk.batchify([[0] * 10**6] + [[0]] * 30_000)


def test_masked_values_are_not_unmasked_in_silence():
    masked = np.ma.array([1, 2], mask=[0, 1])
    text = message([np.zeros(2), masked], error=bk.BackendError)
    assert text.startswith("field 'a.x' in row 7: a masked array would lose its mask.\nUse")


def test_failing_function_is_named_with_its_rows():
    text = message([1, 0], lambda rows: rows[0] // rows[1], bk.SampleError)
    assert text.startswith("the function for field 'a.x' failed on rows 41, 7: ZeroDivisionError")


@pytest.mark.parametrize("rule", [bk.Pad(), bk.Drop(), len])
def test_path_that_matches_nothing_lists_those_that_would(rule):
    with pytest.raises(bk.CollateError, match=r"'a.y', which matches nothing.*\n.*'a', 'a.x'\."):
        bk.batchify([{"a": {"x": 1}}], fields={"a.y": rule})


@pytest.mark.parametrize(("sample", "path"), [([1], ""), (Pair([1], 2), "x")])
def test_added_field_needs_a_place(sample, path):
    with pytest.raises(bk.CollateError, match=r"new field 'm'.\nMake each sample a dict"):
        bk.batchify([sample], fields={path: bk.Pad(mask="m")})


def test_sample_that_contains_itself_is_an_error():
    mapping, items = {}, []
    mapping["self"] = mapping
    items.append(items)
    for sample in (mapping, items):
        with pytest.raises(bk.CollateError, match="row 0 contains itself"):
            bk.batchify([sample])


def test_no_samples_is_an_error():
    with pytest.raises(bk.CollateError, match="no samples"):
        bk.batchify([])
