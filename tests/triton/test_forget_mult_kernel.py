"""The CUDA kernels of forget_mult, run by Triton's interpreter and compiled without a GPU."""

import importlib

import numpy as np
import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from batchkit.ops import _host, _torch, _triton


@pytest.fixture
def interpreted(monkeypatch):
    with monkeypatch.context() as changed:
        changed.setenv("TRITON_INTERPRET", "1")
        yield importlib.reload(_triton)
    importlib.reload(_triton)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 50), (0, 2, 3), (3, 0, 2)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_both_passes_equal_those_of_the_cpu(interpreted, shape, dtype, padded, reverse):
    draw = np.random.default_rng(0)
    f, x, dh = draw.random((3, *shape)).astype(dtype)
    h0, lengths = draw.random(shape[1:]).astype(dtype), None
    if padded:
        lengths = (np.arange(shape[1], dtype="int32") * 3) % (shape[0] + 1)
        padding = np.arange(shape[0])[:, None] >= lengths
        f[padding], x[padding] = np.nan, np.inf
    (h,) = _host.forward([f, x, h0, lengths], reverse)
    wanted = [h, *_host.backward([f, x, h0, lengths, h, dh], reverse)]

    arrays = f, np.asfortranarray(x), h0, lengths, h, dh
    tensors = [array if array is None else torch.from_numpy(array) for array in arrays]
    with np.errstate(invalid="ignore"):
        found = interpreted.forward(*tensors[:4], reverse) + interpreted.backward(*tensors, reverse)
    for tensor, array in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_the_trial_passes_where_the_kernels_run(interpreted):
    assert _torch._triton_works.__wrapped__(torch.device("cpu"))


def test_the_trial_fails_where_triton_cannot_launch(caplog):
    assert not _torch._triton_works.__wrapped__(torch.device("cpu"))
    assert "slower way" in caplog.text


def test_tensors_without_memory_never_reach_triton(caplog):
    with FakeTensorMode():
        assert not _torch._has_kernel(torch.ones(2, 1, 1, device="cuda"))
    assert not caplog.text


@pytest.mark.parametrize("name", ["_forward", "_backward"])
@pytest.mark.parametrize(
    ("floats", "reverse", "ones"),
    [("*fp32", False, ()), ("*fp64", True, ()), ("*fp32", True, ("steps", "width", "hidden"))],
)
def test_they_compile_for_hopper(name, floats, reverse, ones, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(_triton, name)
    # A launch makes a constant of each integer that is 1.
    constants = {"REVERSE": reverse, "BLOCK": _triton._BLOCK} | dict.fromkeys(ones, 1)
    types = {"lengths": "*i64", "steps": "i32", "width": "i32", "hidden": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, floats) for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assembly = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
    assert assembly["cubin"]
    assert ones or "cp.async" in assembly["ptx"], "the loads are not started ahead"
