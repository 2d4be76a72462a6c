"""Strided views and torch tensors take the kernel, and keep their values."""

import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from tests.collate.test_kernel import assert_paths_agree

RULES = [None, bk.Pad(1, side="left", length=2, truncate=True), bk.Ragged()]


def collate(values, rule=None):
    fields = None if rule is None else {0: rule}
    return bk.batchify([(value, 0) for value in values], fields=fields, backend="numpy")[0]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["u1", "i2", "f4", "i8", "c16", "S5"]), st.sampled_from(RULES))
def test_any_view_gives_its_own_values(data, dtype, rule):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    shape += data.draw(st.sampled_from([[], [3]]))
    cuts = st.sampled_from(
        [slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2)]
    )
    cut = tuple(data.draw(cuts) for _ in shape)
    axes = data.draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    whole = np.arange(2 * np.prod(shape)).astype(dtype).reshape(2, *shape)
    views = [one[cut].transpose(axes) for one in whole]
    views += [
        views[0].copy(),
        np.broadcast_to(whole.flat[1], views[0].shape).astype(dtype, copy=False),
    ]
    if rule is None:
        assert np.array_equal(collate(views), np.stack(views))
    assert_paths_agree(lambda: collate(views, rule))


class Doubling(torch.Tensor):
    def numpy(self, *, force=False):
        return 2 * super().numpy(force=force)


def tensors():
    real = torch.arange(6.0).reshape(3, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nested = torch.nested.nested_tensor([real[0], real[1], real[2]])
    return {
        "plain": real,
        "offset": torch.arange(8.0)[2:].reshape(3, 2),
        "transposed": real.reshape(2, 3).T,
        "expanded": real[:1].expand(3, 2),
        "gradient": real.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(real),
        "subclass": real.as_subclass(Doubling),
        "negated": torch._neg_view(real),
        "imaginary": (real * 1j).conj().imag,
        "complex": real * 1j,
        "conjugated": (real * 1j).conj(),
        "int32": real.int(),
        "bool": real > 2,
        "half": real.half(),
        "bfloat16": real.bfloat16(),
        "empty": real[:0],
        "single": real[1, 1],
        "sparse": real.to_sparse(),
        "meta": real.to("meta"),
        "nested": nested,
        "array": real.numpy(),
    }


@pytest.mark.parametrize("exchange", [True, False], ids=["DLPack", "older torch"])
@pytest.mark.parametrize("rule", RULES)
def test_tensors_give_what_converting_each_gives(monkeypatch, exchange, rule):
    def outcome(values):
        try:
            batch = collate(values, rule)
        except bk.BatchkitError as error:
            return str(error)
        return batch.dtype, batch.shape, batch.tobytes()

    if not exchange:
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    given = tensors()
    for name, tensor in given.items():
        for other in tensor, given["plain"], given["complex"], given["half"]:
            for values in [tensor, other], [other, tensor]:
                quick = outcome(values)
                with monkeypatch.context() as patch:
                    patch.setattr(bk.backends.TorchBatcher, "_reads_tensors_in_place", False)
                    assert quick == outcome(values), name
    assert collate([given["plain"], given["negated"]])[1, 2].tolist() == [-4, -5]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "value",
    [
        torch.ones(2, 3),
        torch.ones(3, 2).T,
        np.ones((8, 8, 3), np.uint8)[1:7, 6:0:-1],
        [np.float32(1), np.float32(2)],
    ],
)
def test_no_python_runs_for_each_row(value, rule, pytestconfig):
    def calls(count):
        events, samples = [], [(value, np.int16(1))] * count
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            bk.batchify(samples, fields=rule and {0: rule}, backend="numpy")
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert (calls(200) < calls(2) + 100) == ("kernels" not in pytestconfig.getoption("--without"))
