"""The compiled ways to make an array never give one that reaches outside its memory."""

import sys

import numpy as np
import pytest

from batchkit._memory import _kernel

BYTE = np.dtype(np.uint8)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), [2, 3], (np.int8(100), np.int8(2))])
@pytest.mark.parametrize("dtype", ["?", ">i4", "U2", "M8[s]", "i1,f8", "(2,)f4"])
def test_arrays_are_those_that_numpy_makes(shape, dtype):
    dtype, base = np.dtype(dtype), np.arange(512).view(BYTE)
    wanted = np.ndarray(shape, dtype, base, 3)
    assert _kernel.view(shape, dtype, base, 3).__array_interface__ == wanted.__array_interface__
    made = _kernel.aligned(shape, dtype)
    made[...] = wanted
    assert (made.shape, made.dtype, made.ctypes.data % 64) == (wanted.shape, wanted.dtype, 0)


@pytest.mark.parametrize("shape", [(-1,), (-2, -2), (2**62, 4), (2**63 - 1,), (2**64,), (1,) * 65])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises((ValueError, TypeError)):
        _kernel.view(shape, BYTE, np.zeros(8, BYTE), 0)
    with pytest.raises(ValueError):
        _kernel.aligned(shape, BYTE)


@pytest.mark.parametrize(
    ("base", "offset"),
    [
        (np.zeros(8, BYTE), 1),
        (np.zeros(8, BYTE), -1),
        (np.zeros(8, BYTE), 2**63 - 1),
        (np.zeros(8, BYTE)[::-1], 0),
        (np.broadcast_to(np.uint8(0), 8), 0),
        (np.zeros(8, object), 0),
    ],
)
def test_a_view_needs_enough_plain_bytes(base, offset):
    with pytest.raises(TypeError, match="buffer"):
        _kernel.view((8,), BYTE, base, offset)


def test_bytes_are_never_taken_for_objects():
    with pytest.raises(TypeError, match="objects"):
        _kernel.view((1,), np.dtype(object), np.zeros(8, BYTE), 0)
    with pytest.raises(TypeError, match="objects"):
        _kernel.aligned((1,), np.dtype("i1,O"))


@pytest.mark.parametrize("claimed", [1, 3, 1000])
def test_a_shape_is_read_once(claimed):
    class Shape(list):
        def __len__(self):
            return claimed

    assert _kernel.aligned(Shape([9, 0]), BYTE).shape == (9, 0)
    assert _kernel.view(Shape([9, 0]), BYTE, np.zeros(1, BYTE), 0).shape == (9, 0)


def test_a_view_is_as_writable_as_its_base_and_leaks_no_reference():
    base, dtype = np.frombuffer(bytes(16), BYTE), np.dtype("i1,f8")
    before = sys.getrefcount(base), sys.getrefcount(dtype)
    assert not _kernel.view((1,), dtype, base, 0).flags.writeable
    with pytest.raises(ValueError):
        _kernel.view((0, 2**62, 2**62), dtype, base, 0)
    assert (sys.getrefcount(base), sys.getrefcount(dtype)) == before
