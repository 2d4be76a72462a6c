"""A path with * gives its rule to the fields that it matches."""

import numpy as np
import pytest

import batchkit as bk

SAMPLES = [
    {"I1": 1, "I2": None, "id": 7, "meta": {"a": 1, "b": 2}},
    {"I1": 3, "id": 8, "meta": {"a": 3, "b": 4}},
]
FLOATS = bk.Stack("float32", missing=0)


def collated(fields, samples=SAMPLES):
    return bk.batchify(samples, fields=fields, backend="numpy")


def test_a_pattern_fills_and_casts_what_it_matches_and_nothing_else():
    batch = collated({"I*": FLOATS, "meta.*": bk.Keep()})
    assert [batch[key].dtype for key in ("I1", "I2", "id")] == [np.float32, np.float32, np.int64]
    assert (batch["I2"].tolist(), batch["meta"]) == ([0, 0], {"a": [1, 3], "b": [2, 4]})


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_path_wins_and_then_the_narrower_pattern(order):
    rules = {"*": bk.Drop(), "I*": FLOATS, "I1": bk.Keep(), "meta.a": bk.Keep()}
    batch = collated(dict(list(rules.items())[::order]))
    assert list(batch) == ["I1", "I2", "meta"]
    assert (batch["I1"], batch["I2"].dtype, batch["meta"]) == ([1, 3], np.float32, {"a": [1, 3]})


def test_a_key_may_hold_dots_and_signs():
    samples = [{"a": 1, "a.b": 2, "a.c": 3, "[x]?": 4}]
    batch = collated({"*": FLOATS, "a.b": bk.Keep(), "[x]*": bk.Drop()}, samples)
    assert (batch["a"].dtype, batch["a.b"], batch["a.c"].dtype) == (np.float32, [2], np.float32)
    assert len(batch) == 3


def test_patterns_that_overlap_must_agree_or_be_settled():
    fields = {"I*": FLOATS, "*1": bk.Keep()}
    with pytest.raises(bk.CollateError, match=r"'I1' matches both 'I\*' and '\*1'"):
        collated(fields)
    assert collated({**fields, "I1": bk.Keep()})["I1"] == [1, 3]
    assert collated({**fields, "*1": bk.Stack("float32", missing=0)})["I1"].dtype == np.float32


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(bk.CollateError, match=r"'C\*', which matches nothing"):
        collated({"I*": FLOATS, "C*": bk.Hash(10)})


def test_a_name_with_a_star_never_gives_its_rule_to_another_field_unnoticed():
    samples, fields = [{"price*": 1, "price": 2}], {"price*": bk.Drop()}
    with pytest.raises(bk.CollateError, match=r"'price\*', which is both the name.*'price'"):
        collated(fields, samples)
    assert list(collated({**fields, "price": bk.Stack()}, samples)) == ["price"]
    assert list(collated(fields, [{"price*": 1, "cost": 2}])) == ["cost"]
