"""Hash gives the same buckets for the same values, wherever they come from."""

import random

import numpy as np
import pytest

import batchkit as bk
from batchkit._core._nulls import null_of

pytestmark = pytest.mark.usefixtures("each_path")

# XXH64 with the seed 0, as the reference implementation gives it.
KNOWN = {
    "": 0xEF46DB3751D8E999,
    "a": 0xD24EC4F1A98C6E5B,
    "abc": 0x44BC2CF5AD770999,
    "Nobody inspects the spammish repetition": 0xFBCEA83C8A378BF1,
}


def hashed(values, buckets=2**63):
    batch = bk.batchify([{"x": x} for x in values], fields={"x": bk.Hash(buckets)}, backend="numpy")
    assert batch["x"].dtype == np.int64
    return batch["x"].tolist()


@pytest.mark.parametrize("buckets", [2, 1_000_000, 2**63])
def test_the_buckets_are_those_of_xxh64(buckets):
    assert hashed(KNOWN, buckets) == [1 + known % (buckets - 1) for known in KNOWN.values()]


@pytest.mark.main_env("datasets")
def test_every_length_agrees_with_the_reference_implementation():
    import xxhash

    data = [random.Random(size).randbytes(size) for size in range(130)]
    assert hashed(data) == [1 + xxhash.xxh64_intdigest(one) % (2**63 - 1) for one in data]


def test_an_integer_is_hashed_as_its_digits_and_a_string_as_its_utf8():
    fives = [5, "5", b"5", np.int8(5), np.uint64(5), np.array(5), np.str_("5"), 5.0, np.float32(5)]
    assert len(set(hashed(fives))) == 1
    numbers = [0, -7, -(2**63), 2**63 - 1, 2**64 - 1, 10**30, True]
    assert hashed(numbers) == hashed([str(int(number)) for number in numbers])
    assert hashed(["naïve"]) == hashed(["naïve".encode()])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "bool", "float32", ">i4", "U", "S"])
def test_a_column_gives_the_buckets_of_its_values(dtype):
    column = np.array([[0, 1], [-1, 100], [7, 7]]).astype(dtype)
    for part in column, column[:, 0]:
        batch = bk.Loader({"x": part}, 3, fields={"x": bk.Hash(2**63)}, backend="numpy").peek()
        assert batch["x"].tolist() == hashed(part.tolist()) == hashed(list(part))


def test_what_is_missing_gives_zero():
    assert hashed([None, np.nan, null_of(np.dtype("f4")), "a"])[:3] == [0, 0, 0]
    for samples in [{"y": 1}, {"y": 2, "x": None}], [{"y": 1}, {"y": 2}]:
        assert bk.batchify(samples, fields={"x": bk.Hash(9)})["x"].tolist() == [0, 0]


def test_lists_are_padded_with_zeros():
    a, five = hashed(["a", 5])
    rows = [["a", None, 5], None, [], np.array([5]), ("a",)]
    assert hashed(rows) == [[a, 0, five], [0, 0, 0], [0, 0, 0], [five, 0, 0], [a, 0, 0]]
    assert hashed([[], None]) == [[], []]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (["a", 0.5], "'x' holds the float 0.5 in row 1"),
        ([[1], [2, 3, 2.0**53]], "'x' holds the float .* in row 1"),
        ([np.array(1.0), np.array(0.5)], "'x' holds the float 0.5 in row 1"),
        ([None, {"a": 1}], "'x' holds a dict in row 1"),
        ([["a"], None, "a"], "a list in row 0 but a single value in row 2"),
    ],
)
def test_other_values_are_refused_by_their_row(values, said):
    with pytest.raises(bk.CollateError, match=said):
        hashed(values)


@pytest.mark.parametrize("buckets", [1, 2.5, 2**63 + 1])
def test_there_must_be_a_bucket_beside_that_for_missing_values(buckets):
    with pytest.raises((TypeError, ValueError), match="buckets"):
        bk.Hash(buckets)
