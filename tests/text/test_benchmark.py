import pytest

import batchkit as bk
from benchmarks.same_data import DifferentData
from benchmarks.sections import text

pytestmark = pytest.mark.main_env

ROWS = [{"ids": [1] * len(part)} for part in text.paragraphs("a\nbc\n\nd\n \n\nefgh\n\nijk\n")]


def test_padding_and_fill_are_counted_in_the_delivered_batches():
    sampler = bk.ByLength([4, 1, 4, 3], batch_size=2, shuffle=False)
    assert text.padding(ROWS, batch_sampler=sampler) == pytest.approx((2, 2 / 14, 1))
    assert text.fill(ROWS) == (1, 12 / 2048)


def test_an_epoch_that_loses_a_row_is_rejected():
    with pytest.raises(DifferentData):
        text.padding(ROWS, batch_size=3, drop_last=True)
