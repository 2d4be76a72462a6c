"""Batches and loaders print what they are, and not what they hold."""

import numpy as np

import batchkit as bk
from tests.support import Rows


def sample(i):
    return {"x": np.full((50, 2), 777, np.float32), "meta": {"name": f"n{i}", "ids": [1] * i}}


def test_a_batch_prints_its_rows_and_each_fields_dtype_and_shape(backend):
    loader = bk.Loader(
        Rows(3, sample), 4, pad_last=True, fields={"meta.ids": bk.Drop()}, backend=backend
    )
    assert repr(loader.peek()).splitlines() == [
        "Batch of rows 0, 1, 2, with 1 of filler (epoch 0, step 0)",
        f"  x          {backend} float32 (4, 50, 2)",
        "  meta.name  list of 4, the first 'n0'",
    ]


def test_any_batch_prints_in_a_few_lines():
    assert repr(bk.batchify([(1, 2.5)])).splitlines()[1:] == [
        "  0  numpy int64 (1,)",
        "  1  numpy float64 (1,)",
    ]
    assert repr(bk.Batch(a=None)) == "Batch\n  a  None"
    wide = bk.batchify([dict.fromkeys(map(str, range(500)), "text" * 999)] * 999)
    assert len(repr(wide)) < 5000 and "and 983 more" in repr(wide)
    circular = bk.Batch()
    circular["self"] = [circular]
    assert repr(circular).startswith("Batch")


def test_the_parts_of_a_list_are_named_and_not_printed():
    turn = {"role": "user", "ids": np.zeros(900)}
    batch = bk.batchify([{"turns": [turn] * 3, "pairs": [(turn, 1)]}] * 2)
    assert repr(batch).splitlines()[1:] == [
        "  turns  list of 3, the first dict of 'role', 'ids'",
        "  pairs  list of 1, the first tuple of 2",
    ]


def test_a_loader_prints_its_pipeline_without_reading_a_row(pytestconfig):
    loader = bk.Loader(
        Rows(1200, lambda i: 1 / 0),
        32,
        shuffle=True,
        transform=sample + bk.transforms.Filter(len),
        fields={"meta.ids": bk.Pad(mask="mask")},
        batch_transform=dict,
        num_workers=2,
    )
    lines = repr(loader).splitlines()
    if "kernels" in pytestconfig.getoption("--without"):
        assert lines.pop().startswith("  kernels          switched off")
    assert lines == [
        "Loader",
        "  source           Rows, 1,200 rows",
        "  order            shuffle=True, seed=0",
        "  transform        Map(sample) + Filter(len)",
        "  batches          batch_size=32",
        "  fields           'meta.ids': Pad(mask='mask')",
        "  batch_transform  dict",
        "  workers          num_workers=2",
        "  backend          the one in force",
    ]
    assert "generator, a stream" in repr(bk.Loader(row for row in range(3)))
