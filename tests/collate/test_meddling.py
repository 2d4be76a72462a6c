"""Code that runs in the middle of collation cannot make the kernel touch memory that has gone.

Some of these faults show only under tools/sanitize.
"""

import contextlib
import gc
import itertools
import sys
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit._collate._compiled import kernel


def test_comparing_dtypes_cannot_free_a_sample():
    class Title:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            for sample in samples:
                sample.clear()
            return True

    def sample():
        record = np.dtype({"names": ["a"], "formats": ["i8"], "titles": [Title()]})
        return {"x": np.arange(512), "y": np.ones(512, record), "z": np.arange(512)}

    samples = []
    samples += [sample(), sample()]
    assert kernel.stack_fields(samples, np.empty) is None


def test_equal_record_dtypes_that_are_not_one_object_are_stacked():
    samples = [{"x": np.full(2, row, [("a", "i1"), ("b", "f4")])} for row in range(3)]
    assert bk.batchify(samples, backend="numpy")["x"]["b"].tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("calm", [0, 1])
def test_keys_that_become_equal_cannot_swap_their_fields_types(calm):
    class Key:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            return next(calls) >= calm

    def empty(shape, dtype):
        sample.clear()
        sample.update(later)
        return np.empty(shape, dtype)

    calls = itertools.repeat(-1)
    sample = {Key(): np.complex128(1), Key(): True}
    later = dict.fromkeys(sample, np.complex128(1))
    calls = itertools.count()
    assert kernel.stack_fields([sample] * 2000, empty) is None


def test_a_class_that_claims_to_equal_float_is_not_read_as_one():
    class Claiming(type):
        def __hash__(cls):
            return hash(float)

        def __eq__(cls, other):
            return True

    odd = Claiming("Odd", (), {})()
    assert kernel.stack([odd], np.empty) is kernel.measure([[odd]]) is None
    assert kernel.stack_fields([{"x": odd}], np.empty) == {"x": [odd]}


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.resize(1, refcheck=False),
        lambda rows: rows.__setstate__(np.zeros(512, "i1").__reduce__()[2]),
    ],
)
def test_row_numbers_changed_during_a_gather_are_declined(change):
    rows = np.zeros(512, np.int64)

    def empty(shape, dtype):
        change(rows)
        return np.empty(shape, dtype)

    assert kernel.take([np.arange(3)], None, rows, empty) is None


def test_a_key_that_empties_its_dict_when_compared_is_declined():
    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            samples[1].clear()
            return True

    samples = [{Key("a"): np.ones(512), "b": np.ones(512)} for _ in range(2)]
    assert kernel.stack_fields(samples, np.empty) is None
    assert kernel.split(samples) is None


RULES = [None, {"x": bk.Stack()}, {"x": bk.Pad(length=600)}, {"x": bk.Ragged()}]
MAKERS = [lambda: np.full(512, 1000), lambda: [int("1000") for _ in range(512)]]


def assert_right_or_refused(samples, fields):
    with contextlib.suppress(bk.CollateError):
        values = bk.batchify(samples, fields=fields, backend="numpy")["x"]
        assert set(np.unique(values).tolist()) <= {0, 1000}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("fields", RULES)
def test_a_finalizer_may_replace_values_at_any_allocation(make, fields):
    samples = [{"x": make(), "y": "a"} for _ in range(3)]
    running = True

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if running:
                for sample in samples:
                    sample["x"] = make()
                Garbage()

    threshold = gc.get_threshold()
    Garbage()
    gc.set_threshold(1, 1, 1 << 30)
    try:
        assert_right_or_refused(samples, fields)
    finally:
        running = False
        gc.set_threshold(*threshold)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("fields", RULES)
@pytest.mark.parametrize("count", [8, 80])  # The larger is copied without the GIL.
def test_another_thread_may_replace_values_and_samples(make, fields, count):
    samples = [{"x": make()} for _ in range(count)]
    done = threading.Event()

    def meddle():
        for row in itertools.cycle(range(count)):
            samples[row]["x"] = make()
            samples[row - 1] = {"x": make()}
            if done.is_set():
                return

    thread, interval = threading.Thread(target=meddle), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(10):
            assert_right_or_refused(samples, fields)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
