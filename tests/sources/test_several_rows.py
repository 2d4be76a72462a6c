"""``__getitems__`` that gives something other than one sample a row."""

import errno

import pytest

import batchkit as bk
from tests.support import Rows, plain


class Fields(Rows):
    def __getitems__(self, rows):
        return [list(column) for column in zip(*map(self.function, rows))]


class Splitting(Rows):
    def __getitems__(self, rows):
        return [word for row in rows for word in self.function(row).split()]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_a_list_of_fields_is_read_singly_at_any_batch_size(size):
    batches = plain(list(bk.Loader(Fields(8, lambda i: (i, -i)), size)))
    assert [row for xs, ys in batches for row in zip(xs, ys)] == [(i, -i) for i in range(8)]


@pytest.mark.parametrize(("size", "function"), [(2, lambda i: (i, "a")), (4, lambda i: (i, i))])
def test_a_source_that_plainly_gives_samples_is_asked_for_each_row_once(size, function):
    asked = []

    class Counting(Rows):
        def __getitems__(self, rows):
            asked.extend(rows)
            return list(map(self.function, rows))

    list(bk.Loader(Counting(10, function), size))
    assert asked == list(range(10))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("more", [{}, {"num_workers": 1}, {"shuffle_window": 2}])
def test_more_samples_than_rows_is_an_error_that_points_to_flat_map(size, more):
    source = Splitting(2, ["a b", "c d"].__getitem__)
    with bk.Loader(source, size, max_errors=9, **more) as loader:
        with pytest.raises(bk.SourceError, match="FlatMap"):
            list(loader)
        assert not loader.skipped


@pytest.mark.main_env("datasets")
def test_a_splitting_hugging_face_transform_is_such_an_error():
    import datasets

    def split(rows):
        return {"text": [word for text in rows["text"] for word in text.split()]}

    source = datasets.Dataset.from_dict({"text": ["a b", "c d"]}).with_transform(split)
    with pytest.raises(bk.SourceError, match="4 samples for rows 0, 1"):
        list(bk.Loader(source, 2))


@pytest.mark.parametrize("fault", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
@pytest.mark.parametrize("more", [{}, {"num_workers": 1}, {"shuffle_window": 2}])
def test_a_fault_of_the_machine_is_no_bad_row(fault, more):
    def fail(row):
        raise fault

    for options in ({"dataset": Rows(4, fail)}, {"dataset": range(4), "transform": fail}):
        with bk.Loader(**options, max_errors=9, **more) as loader:
            with pytest.raises(bk.SampleError, match="The machine is at fault"):
                list(loader)
            assert not loader.skipped


@pytest.mark.parametrize("more", [{}, {"num_workers": 1}, {"shuffle_window": 2}])
def test_a_fault_that_the_program_is_handling_is_not_blamed_on_a_row(more):
    try:
        raise MemoryError
    except MemoryError:
        with bk.Loader([1, 0], transform=lambda row: 1 / row, max_errors=1, **more) as loader:
            assert [batch.tolist() for batch in loader] == [[1.0]]
            assert loader.skipped == [1]
