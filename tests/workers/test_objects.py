"""Objects of the user's own classes come from a worker as they would without one."""

import collections
import io
import types

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows


class Plain:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Restored(Plain):
    def __getstate__(self):
        return [self.value]

    def __setstate__(self, state):
        (self.value,) = state


def namespace(value):
    return types.SimpleNamespace(value=value)


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"shuffle_window": 1}])
@pytest.mark.parametrize("make", [Plain, Slotted, Restored, namespace])
def test_samples_of_a_plain_class_come_from_a_worker_and_may_be_kept(make, options):
    source = Rows(40, lambda i: make((np.full(999, i), collections.UserDict(inner=Plain(i)))))
    with bk.Loader(source, 2, num_workers=1, **options) as loader:
        samples = [sample for batch in loader for sample in batch]
    assert [type(sample) for sample in samples] == [type(make(0))] * 40
    for i, sample in enumerate(samples):
        array, mapping = sample.value
        assert array.tolist() == [i] * 999
        assert type(mapping) is collections.UserDict and mapping["inner"].value == i


@pytest.mark.main_env
def test_pictures_and_a_batch_class_of_tensors_come_from_a_worker():
    import torch
    from PIL import Image

    def picture(i):
        file = io.BytesIO()
        mode, kind = [("RGB", "JPEG"), ("P", "PNG"), ("I;16", "PNG")][i]
        Image.linear_gradient("L").convert(mode).save(file, kind)
        return Image.open(file)

    def collate(pictures):
        return Plain((pictures, torch.arange(3)))

    (batch,) = bk.Loader(Rows(3, picture), 3, collate_fn=collate, num_workers=1, backend="torch")
    assert batch.value[0] == [picture(i) for i in range(3)]
    assert batch.value[1].equal(torch.arange(3))


@pytest.mark.main_env
def test_a_palette_keeps_its_alpha():
    from PIL import Image

    levels = np.arange(0, 256, 4, dtype="u1").reshape(4, 4, 4)
    picture = Image.fromarray(levels).quantize()
    ((arrived,),) = bk.Loader([picture], num_workers=1, collate_fn=list)
    assert arrived.convert("RGBA") == picture.convert("RGBA")
    assert np.array_equal(arrived, picture)


def in_a_circle(_):
    made = Plain(None)
    made.value = made
    return made


def with_records(i):
    return Plain(np.rec.array([(i, 0.5)], names="row,weight"))


@pytest.mark.parametrize(
    "make", [in_a_circle, with_records, lambda i: Plain(collections.OrderedDict(a=i))]
)
def test_an_object_that_would_come_back_changed_asks_for_a_pickle(make):
    with pytest.raises(bk.SerdeError, match=r"(?s)value.*allow_pickle=True"):
        list(bk.Loader(Rows(1, make), num_workers=1))
    ((sample,),) = bk.Loader(Rows(1, make), num_workers=1, pool=bk.Processes(allow_pickle=True))
    assert type(sample.value) is type(make(0).value)
