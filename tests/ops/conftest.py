import pytest

import batchkit as bk


@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.backend(name.partition(".")[0]))
        for name in ("torch", "tensorflow", "jax", "mxnet", "mxnet.np")
    ]
)
def framework(request):
    """The batcher of each framework that has gradients."""
    if request.param == "mxnet.np":
        return bk.MXNetBatcher(api="np")
    with bk.use_backend(request.param) as batcher:
        return batcher
