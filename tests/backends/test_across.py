import pytest

from tests.support import run_python

pytestmark = pytest.mark.backend("torch", "jax")

CHECKS = """
import jax, numpy as np, torch
import batchkit as bk
from batchkit.backends import _across

_across._PLATFORMS["cpu"] = "cpu"  # So that a machine without a GPU makes the same calls.
by_host = []
numpy = torch.Tensor.numpy
torch.Tensor.numpy = lambda self, **options: by_host.append(self.dtype) or numpy(self, **options)

values = np.arange(24).reshape(2, 3, 4)
for dtype in torch.float32, torch.bfloat16, torch.uint8, torch.int32:
    tensor = torch.tensor(values, dtype=dtype, device=DEVICE)
    arrays = bk.convert([tensor, tensor.transpose(0, 2), tensor[:, 1:, ::2]], "jax")
    tensor.zero_()
    for array, wanted in zip(arrays, [values, values.transpose(2, 1, 0), values[:, 1:, ::2]]):
        assert array.tolist() == wanted.tolist() and f"torch.{array.dtype}" == str(dtype)
assert not by_host

lent, dlpack = [], torch.Tensor.__dlpack__
torch.Tensor.__dlpack__ = lambda self, **options: lent.append(self) or dlpack(self, **options)
array = bk.convert(torch.ones(64, device=DEVICE), "jax")
lent.pop().zero_()  # As torch does when it uses that memory again.
assert array.tolist() == [1] * 64
assert jax.jit(lambda: bk.convert(torch.ones(2, device=DEVICE), "jax") + 1)().tolist() == [2, 2]
lent.clear()

x = torch.tensor([1.0, 2.0], device=DEVICE, requires_grad=True)
y, backprop = bk.ops.vjp(lambda x: x * x, x, backend="jax")
(gradient,) = backprop(torch.ones_like(y))
assert (y.tolist(), gradient.tolist(), gradient.device) == ([1, 4], [2, 4], x.device)
assert not by_host

try:
    bk.convert(torch.tensor([1 << 40], device=DEVICE), "jax")
except bk.BackendError as error:
    print(error, flush=True)
"""


def check(device):
    result = run_python(f"DEVICE = {device!r}{CHECKS}")
    assert "cannot hold" in result.stdout, result.stderr


def test_dlpack_gives_jax_a_copy_with_the_same_values():
    check("cpu")


@pytest.mark.gpu
def test_a_tensor_goes_to_jax_without_leaving_the_gpu():
    import torch

    if torch.cuda.device_count() != 1:
        pytest.skip("there is not exactly one CUDA device")
    check("cuda")
