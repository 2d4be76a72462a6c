"""Threads estimate the size of a stream's samples, and that must not disturb the samples."""

import pytest

import batchkit as bk


class Growing(dict):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self.setdefault(name, 0)


def keys_seen(samples):
    options = {"num_workers": 1, "pool": bk.Threads(), "collate_fn": list}
    with bk.Loader(iter(samples), transform=lambda sample: " ".join(sample), **options) as loader:
        return list(loader)


def test_a_sample_that_answers_any_attribute_gains_no_field():
    assert keys_seen([Growing(x=1)]) == [["x"]]


@pytest.mark.backend("torch")
def test_a_sparse_tensor_may_refuse_to_give_its_size():
    import torch

    assert keys_seen([{"x": torch.eye(2).to_sparse()}]) == [["x"]]
