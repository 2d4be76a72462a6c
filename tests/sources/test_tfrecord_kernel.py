"""The compiled parser of Examples, against protobuf."""

import random

import numpy as np
import pytest

from batchkit._collate._columns import samples_of
from batchkit.sources._tfrecord import _tfrecord
from tests.sources.test_tfrecord import example, field

pytestmark = pytest.mark.main_env


def test_the_kernel_gives_what_protobuf_does_or_declines(pytestconfig):
    assert ("kernels" not in pytestconfig.getoption("--without")) == _tfrecord.IS_COMPILED
    draw, taken = random.Random(0), 0
    features = [(b"a", field(1, field(1, b"x") * 2)), (b"b", field(2, field(1, bytes(8))))]
    features += [(b"c", field(3, field(1, b"\xff" * 9 + b"\x01\x05"))), (b"d", field(3, b""))]
    for _ in range(5000 * _tfrecord.IS_COMPILED):
        pair = [bytearray(example(*draw.sample(features, 4))) for _ in range(2)]
        for _ in range(draw.randrange(3)):
            data = draw.choice(pair)
            data[draw.randrange(len(data))] = draw.choice(b"\0\1\2\x08\x0a\x12\x1aab\x80\xff")
        pair = [bytes(data) for data in pair[: draw.choice([1, 2])]]
        if columns := _tfrecord.columns_of([bytes(12) + one + bytes(4) for one in pair], np.empty):
            assert repr(samples_of(columns)) == repr(list(map(_tfrecord.parse_example, pair)))
            taken += 1
    assert taken >= 2000 * _tfrecord.IS_COMPILED
