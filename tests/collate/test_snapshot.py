"""The compiled guarding copy makes what the Python one makes, and shares what that shares."""

import collections
import dataclasses
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from batchkit._collate import _snapshot
from batchkit._collate._snapshot import snapshot
from batchkit._core._tree import children

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


def read_only(array):
    array.flags.writeable = False
    return array


DTYPES = st.sampled_from(["?", "u1", "f2", ">i4", "f8", "c8", "U3", "M8[s]", "i2,f4", "O"])
ARRAYS = st.builds(
    lambda shape, dtype, view: view(
        np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    ),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=4) | st.just((70, 70)),
    DTYPES,
    st.sampled_from([np.asarray, np.transpose, np.flip, read_only, np.ma.asarray]),
)
LEAVES = st.one_of(
    st.sampled_from([None, True, 3, 0.5, "a", b"b", 1j, bytearray(2), {1}, range(2)]),
    DTYPES.map(lambda dtype: np.ones(1, dtype)[0]),
    ARRAYS,
)


def containers(parts):
    lists, dicts = st.lists(parts, max_size=3), st.dictionaries(st.sampled_from("abc"), parts)
    others = [dicts.map(collections.OrderedDict), dicts.map(collections.UserDict)]
    return st.one_of(
        lists, lists.map(tuple), dicts, st.builds(Pair, parts, parts), parts.map(Box), *others
    )


def described(copied, original):
    shown = [type(copied), copied is original]
    if isinstance(copied, np.ndarray):
        shown += [copied.dtype, copied.shape, copied.strides, copied.flags.writeable]
        return [*shown, np.asarray(copied).tolist(), np.may_share_memory(copied, original)]
    parts = children(copied)
    if parts is None:
        return [*shown, repr(copied)]
    return [*shown, [(key, described(parts[key], children(original)[key])) for key in parts]]


def same(value):
    return value


def in_python(value, up_to):
    with mock.patch.object(_snapshot, "snapshot", _snapshot._plain_snapshot):
        return _snapshot.snapshot(value, up_to, same)


@settings(max_examples=300)
@given(st.recursive(LEAVES, containers, max_leaves=6), st.sampled_from([None, 0, 8, 24, 2**70]))
def test_both_paths_copy_alike(value, up_to):
    assert described(snapshot(value, up_to, same), value) == described(
        in_python(value, up_to), value
    )


def test_the_kernel_is_used_wherever_it_was_compiled(request):
    compiled = "kernels" not in request.config.getoption("--without")
    assert (snapshot is not _snapshot._plain_snapshot) == compiled


@pytest.mark.backend("torch")
@pytest.mark.parametrize("up_to", [None, 24, 23])
def test_tensors_are_copied_up_to_the_limit_with_their_strides_and_graph(up_to):
    import torch

    dense = torch.arange(6.0).reshape(2, 3)
    for tensor in (dense, dense.T, torch.nn.Parameter(dense), dense.to_sparse()):
        for copied in (in_python([tensor], up_to)[0], snapshot([tensor], up_to, same)[0]):
            assert (copied is tensor) == (up_to == 23 and not tensor.is_sparse)
            assert torch.equal(copied.to_dense(), tensor.to_dense())
            assert (copied.stride(), copied.requires_grad) == (
                tensor.stride(),
                tensor.requires_grad,
            )


def test_a_sample_that_holds_itself_is_an_error_and_no_crash():
    sample = {}
    sample["all"] = [(sample,)]
    with pytest.raises(RecursionError):
        snapshot(sample)
