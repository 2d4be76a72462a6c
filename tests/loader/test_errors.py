"""Bad rows: raised at their step, or skipped and listed."""

import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit.transforms import Filter
from tests.support import Rows, Stream, everything, indices


def bad_at(*rows):
    def read(row):
        if row in rows:
            raise KeyError(f"no label for {row}")
        return {"i": row}

    return read


def until_error(loader, kind):
    seen = []
    with pytest.raises(kind) as caught:
        for batch in loader:
            seen.append(batch.indices.tolist())
    return seen, caught.value


@pytest.mark.parametrize(
    "source, options",
    [
        (Rows(99, bad_at(5)), {}),
        (range(99), {"transform": bad_at(5)}),
        (Stream(range(99)), {"transform": bad_at(5)}),
        (Rows(99, bad_at(5)), {"transform": Filter(bool)}),
        (Stream(Rows(99, bad_at(5))), {"transform": dict}),
        (bk.sources.Interleave([Rows(99, bad_at(5))]), {}),
    ],
)
def test_an_error_comes_at_its_step_with_its_row_and_traceback(source, options, any_pool):
    seen, error = until_error(bk.Loader(source, 2, **options, **any_pool), bk.SampleError)
    assert seen == [[0, 1], [2, 3]]
    assert error.index == 5
    assert "row 5" in str(error)
    assert "KeyError: 'no label for 5'" in str(error)
    assert ", in read" in error.traceback
    assert "no label for 5" in str(error.__cause__)


def test_an_exception_that_cannot_be_pickled_still_arrives(workers):
    class Locked(Exception):
        def __init__(self):
            super().__init__("held")
            self.lock = threading.Lock()

    def read(row):
        raise Locked

    with pytest.raises(bk.SampleError, match=r"row 0 failed: .*Locked: held"):
        list(bk.Loader(Rows(2, read), **workers))


def test_stop_iteration_from_a_row_does_not_end_the_pass_in_silence(workers):
    with pytest.raises(bk.SampleError, match="StopIteration"):
        list(bk.Loader(Rows(3, lambda i: next(iter([]))), **workers))


def test_a_collate_error_names_the_source_rows(any_pool):
    source = Rows(9, lambda i: {"a": {"x": np.zeros(5 if i == 7 else 2)}})
    seen, error = until_error(bk.Loader(source, 3, **any_pool), bk.CollateError)
    assert len(seen) == 2
    assert "'a.x' has shape (2,) in row 6 but (5,) in row 7" in str(error)


def test_a_failing_collate_fn_names_its_rows(workers):
    with pytest.raises(bk.SampleError, match="collate_fn failed on rows 0, 1: ZeroDivision"):
        list(bk.Loader(Rows(2), 2, collate_fn=lambda samples: 1 / 0, **workers))


def test_a_transform_that_forgets_to_return_is_an_error():
    with pytest.raises(bk.SampleError, match="returned None"):
        list(bk.Loader(Rows(2), transform=lambda sample: sample.update(x=1)))


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 1}])
def test_after_an_error_next_tries_the_same_step_again(options, any_pool, tmp_path):
    mended = tmp_path / "mended"
    source = Rows(6, lambda i: {"i": i} if mended.exists() else bad_at(3)(i))
    loader = bk.Loader(source, 2, **options, **any_pool)
    batches = iter(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(bk.SampleError):
            next(batches)
    assert loader.state_dict()["step"] == 1
    mended.touch()
    assert indices(batches) == [[2, 3], [4, 5]]


def test_max_errors_skips_logs_and_lists(any_pool, caplog):
    loader = bk.Loader(Rows(8, bad_at(1, 4, 5)), 2, max_errors=3, **any_pool)
    for _ in range(2):
        assert [(b.step, b["i"].tolist()) for b in loader] == [(0, [0]), (1, [2, 3]), (3, [6, 7])]
        assert loader.skipped == [1, 4, 5]
    assert "skipped row 4 in epoch 1" in caplog.text
    assert "no label for 4" in caplog.text
    assert loader.replay(0, 0).indices.tolist() == [0]


@pytest.mark.parametrize("options", [{}, {"shuffle_window": 1}])
def test_one_bad_sample_too_many_is_raised(options, any_pool):
    loader = bk.Loader(Rows(9, bad_at(0, 4, 7)), 2, max_errors=2, **options, **any_pool)
    _, error = until_error(loader, bk.SampleError)
    assert error.index == 7
    assert "max_errors=2" in str(error)
    assert loader.skipped == [0, 4]


def test_with_blocks_batches_stay_full_around_a_skipped_row(any_pool):
    loader = bk.Loader(Stream(range(7)), 3, transform=bad_at(1, 6), max_errors=2, **any_pool)
    assert indices(loader) == [[0, 2, 3], [4, 5]]
    assert loader.skipped == [1, 6]


def test_an_endless_run_of_bad_rows_is_an_error_and_no_spin(workers):
    loader = bk.Loader(
        Stream([0]), transform=bad_at(0), batches_per_epoch=2, max_errors=5, **workers
    )
    assert until_error(loader, bk.SampleError)[0] == []


def test_a_rank_whose_rows_are_all_skipped_still_takes_the_step(any_pool):
    loader = bk.Loader(Rows(4, bad_at(0, 2)), 2, shard=bk.Shard(0, 2), max_errors=2, **any_pool)
    assert list(map(everything, loader)) == [({"i": [1]}, [1], [False], 0, 0)]
    assert loader.skipped == [0, 2]


def test_the_count_of_skipped_rows_survives_a_resume():
    def make():
        return bk.Loader(Rows(6, bad_at(0, 4)), 2, max_errors=1)

    loader, resumed = make(), make()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert until_error(resumed, bk.SampleError)[0] == [[2, 3]]


def test_a_bad_line_of_a_file_is_a_source_error_that_can_be_skipped(workers, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"i": 0}\n{"i": \n{"i": 2}\n')
    source = bk.sources.JsonLines(tmp_path / "a.jsonl")
    with pytest.raises(bk.SourceError, match=r"a\.jsonl, line 2"):
        list(bk.Loader(source, 3, **workers))
    assert indices(bk.Loader(source, 3, max_errors=1, **workers)) == [[0, 2]]


def test_passing_over_an_epoch_of_nothing_but_bad_rows_ends_in_their_error():
    loader = bk.Loader(Stream([0]), transform=bad_at(0), batches_per_epoch=2)
    loader.set_epoch(1)
    assert until_error(loader, bk.SampleError)[0] == []
