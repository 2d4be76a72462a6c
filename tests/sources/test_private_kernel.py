"""A sample goes without a copy only if nothing else can reach a part of it that can change."""

import datetime
import random
import weakref

import numpy as np
import pytest

from batchkit._core._kernels import has_kernel
from batchkit.sources._rows._private import is_private

FIXED = [1, 2.5, "a", b"b", None, True, np.float32(1), datetime.date(2031, 1, 1)]


def tree(rng, kept, depth=4):
    if not depth or rng.random() < 0.3:
        if rng.random() < 0.7:
            return rng.choice(FIXED)
        made = np.zeros(3)
    else:
        parts = [tree(rng, kept, depth - 1) for _ in range(rng.randint(1, 3))]
        made = rng.choice([list, tuple, lambda parts: dict(enumerate(parts))])(parts)
    if rng.random() < 0.1:
        ways = [weakref.ref, memoryview, np.ndarray.view] * isinstance(made, np.ndarray)
        kept.append(rng.choice([*ways, lambda same: same])(made))
    return made


def test_a_sample_is_private_unless_a_part_is_kept():
    rng, compiled = random.Random(0), has_kernel("sources._rows._private_kernel")
    for _ in range(2000):
        kept = []
        samples = [tree(rng, kept)]
        assert is_private(samples, 0) == (compiled and not kept)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(4)[:2],
        lambda: np.zeros((2, 3), order="F"),
        lambda: np.array([[], None], object),
        lambda: [[]] * 2,
        bytearray,
        object,
    ],
)
def test_views_repeats_and_other_objects_are_left_to_the_copier(make):
    samples = [{"x": make()}]
    assert not is_private(samples, 0)
