import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchkit.images import _kernel, _resample
from batchkit.images._boxes import Box


@st.composite
def spans(draw):
    """A picture's side, and where a box starts on it and how far it goes."""
    size = draw(st.integers(1, 90))
    start = draw(st.integers(0, size - 1) | st.floats(0, size - 0.01))
    return size, start, (size - start) * draw(st.just(1) | st.floats(0.001, 1))


@settings(max_examples=150)
@given(
    spans(),
    spans(),
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4)),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([1, -1])] * 2),
    st.booleans(),
    st.booleans(),
)
def test_the_kernel_gives_numpys_bytes_with_and_without_vectors(
    down, across, shape, layout, steps, floats, cubic
):
    rng = np.random.default_rng(shape)
    pixels = rng.integers(-80, 336, (down[0], across[0], shape[2])).clip(0, 255).astype(np.uint8)
    box = Box(down[1], across[1], down[2], across[2])
    levels = rng.normal(size=(2, shape[2])).astype(np.float32) if floats else None

    def result(resample, *more):
        memory = np.full([3, *(shape[axis] for axis in layout)], 7, "f4" if floats else "u1")
        out = memory[1].transpose(np.argsort(layout))[:: steps[0], :: steps[1]]
        resample(pixels, box, out, levels, cubic, *more)
        return memory.tobytes()

    right = result(_resample.with_numpy)
    assert result(_kernel.resample) == right
    assert result(_kernel.resample, False) == right


def test_a_plain_picture_stays_plain_however_far_it_shrinks():
    out = np.empty((1, 2, 3), np.uint8)
    _kernel.resample(np.full((2, 50_000, 3), 255, np.uint8), Box(0, 0, 2, 50_000), out, None)
    assert (out == 255).all()


@pytest.mark.parametrize(
    "change",
    [
        *({"box": box} for box in [(-1, 0, 4, 4), (0, 1, 4, 4), (0, 0, 0, 4), (0, 0, 4, np.nan)]),
        *({"pixels": np.zeros(shape, "u1")} for shape in [(4, 4), (4, 4, 1), (3, 4, 3)]),
        {"pixels": np.zeros((4, 4, 3), "u2")},
        {"pixels": np.zeros((4, 4, 3), "u1")[::-1]},
        {"out": np.zeros((0, 2, 3), "u1")},
        {"out": np.zeros((2, 2, 3), "f4")},
        {"out": np.broadcast_to(np.uint8(0), (2, 2, 3))},
        {"levels": np.zeros((2, 3), "f4")},
        {"out": np.zeros((2, 2, 3), "f4"), "levels": np.zeros((2, 2), "f4")},
    ],
)
def test_the_kernel_refuses_arguments_that_do_not_fit(change):
    arguments = {"pixels": np.zeros((4, 4, 3), "u1"), "box": (0, 0, 4, 4), "levels": None}
    with pytest.raises(ValueError, match="do not fit"):
        _kernel.resample(**{**arguments, "out": np.zeros((2, 2, 3), "u1"), **change})


def test_other_threads_run_while_the_kernel_does():
    pixels, out = np.ones((4, 4, 1), np.uint8), np.zeros((3000, 3000, 1), np.uint8)
    seen_half_done = False
    for _ in range(20):
        out[...] = 0
        arguments = (pixels, Box(0, 0, 4, 4), out, None, False, False)
        thread = threading.Thread(target=_kernel.resample, args=arguments)
        thread.start()
        while thread.is_alive() and not seen_half_done:
            seen_half_done = bool(out[0, 0, 0] and not out[-1, -1, 0])
        thread.join()
        if seen_half_done:
            break
    assert seen_half_done
