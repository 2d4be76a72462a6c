"""Which rows a loader gives, in which batches."""

import collections
import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest

import batchkit as bk
from tests.support import Rows, Stream, everything, indices, plain, run_python


def test_rows_come_in_turn_with_their_numbers(any_pool):
    loader = bk.Loader(Rows(7, lambda i: {"x": np.full(2, i), "s": str(i)}), 3, **any_pool)
    batches = list(loader)
    assert len(loader) == 3
    assert indices(batches) == [[0, 1, 2], [3, 4, 5], [6]]
    assert everything(batches[2]) == ({"x": [[6, 6]], "s": ["6"]}, [6], [True], 0, 2)
    assert batches[0].indices.dtype == np.int64


def test_each_epoch_has_every_row_once_in_a_new_order(any_pool):
    loader = bk.Loader(Rows(50), 8, shuffle=True, **any_pool)
    first, second = (np.concatenate([b["i"] for b in loader]).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second != list(range(50))


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    one, other = (bk.Loader(Rows(50), 50, shuffle=True, seed=seed) for seed in (0, 1))
    one.set_epoch(1)
    assert indices(one) != indices(other)


def test_drop_last_drops_and_pad_last_fills(any_pool):
    assert indices(bk.Loader(Rows(5), 2, drop_last=True, **any_pool)) == [[0, 1], [2, 3]]
    for source in (Rows(5), {"i": np.arange(5)}, Stream(Rows(5))):
        *_, last = bk.Loader(source, 3, pad_last=True, index_field="row", **any_pool)
        fields = {"i": [3, 4, 4], "row": [3, 4, -1]}
        assert everything(last) == (fields, [3, 4, 4], [True, True, False], 0, 1)
        assert last.size == 3


def test_an_empty_source_gives_an_empty_pass(workers):
    assert list(bk.Loader([], 2, shuffle=True, **workers)) == []
    assert list(bk.Loader(Stream([]), 2, **workers)) == []


def test_more_workers_than_rows_finishes():
    assert indices(bk.Loader(Rows(2), num_workers=4)) == [[0], [1]]


def test_tuples_give_tuple_batches_with_the_index_last(workers):
    (batch,) = bk.Loader(Rows(2, lambda i: (i * 0.5, str(i))), 2, index_field="i", **workers)
    assert type(batch) is bk.TupleBatch
    assert plain(batch) == [[0.0, 0.5], ["0", "1"], [0, 1]]


def test_other_samples_keep_their_type_and_indexed_gives_their_rows(workers):
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int

    Pair = collections.namedtuple("Pair", "point name")
    loader = bk.Loader(Rows(3, lambda i: Pair(Point(i), "a")), 2, **workers)
    (_, _), (rows, batch) = loader.indexed()
    assert (type(batch), type(batch.point)) == (Pair, Point)
    assert rows.tolist() == batch.point.x.tolist() == [2]
    with pytest.raises(bk.CollateError, match="indexed"):
        list(bk.Loader([1, 2], index_field="i", **workers))


def test_index_field_never_overwrites_a_field():
    with pytest.raises(bk.CollateError, match="index_field is 'i'"):
        list(bk.Loader(Rows(2), index_field="i"))


def test_samplers_decide_the_rows(any_pool):
    loader = bk.Loader(Rows(9), 2, sampler=[8, 8, np.int32(1)], **any_pool)
    assert (indices(loader), len(loader)) == ([[8, 8], [1]], 2)
    loader = bk.Loader(Rows(9), batch_sampler=[[3], [1, 2, 0]], **any_pool)
    assert (indices(loader), len(loader)) == ([[3], [1, 2, 0]], 2)


def test_a_batch_sampler_may_refill_one_list():
    def batches():
        rows = [0, 0]
        for first in (0, 2):
            rows[:] = first, first + 1
            yield rows

    assert indices(bk.Loader(Rows(4), batch_sampler=batches())) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("wrong", [9, -1, "a", 1.5])
def test_a_samplers_wrong_row_is_refused_at_its_step(wrong, workers):
    batches = iter(bk.Loader(Rows(9), sampler=[4, wrong], **workers))
    assert next(batches).indices.tolist() == [4]
    with pytest.raises(bk.SourceError, match="sampler"):
        next(batches)


def test_a_generator_is_not_taken_for_an_empty_second_epoch():
    loader = bk.Loader(Rows(3), 3, sampler=iter([2, 1]))
    assert indices(loader) == [[2, 1]]
    with pytest.raises(bk.SourceError, match="sampler is a one-shot"):
        list(loader)


@pytest.mark.backend("torch")
def test_torch_samplers_repeat_with_the_seed_and_change_with_the_epoch():
    from torch.utils.data import BatchSampler, RandomSampler

    def epochs():
        sampler = BatchSampler(RandomSampler(range(30)), 10, False)
        loader = bk.Loader(Rows(30), batch_sampler=sampler)
        return indices(loader), indices(loader)

    first, second = epochs()
    assert epochs() == (first, second)
    assert first != second


def test_getitems_is_used_unless_a_subclass_has_changed_the_rows(workers):
    class Bulk(Rows):
        def __getitems__(self, rows):
            return [{"i": row, "together": len(rows)} for row in rows]

    class Doubled(Bulk):
        def __getitem__(self, row):
            return {"i": 2 * row}

    assert plain(list(bk.Loader(Bulk(2), 2, **workers))) == [{"i": [0, 1], "together": [2, 2]}]
    assert plain(list(bk.Loader(Doubled(2), 2, **workers))) == [{"i": [0, 2]}]


@pytest.mark.backend("torch")
def test_collate_fn_replaces_collation_and_its_batch_knows_its_rows(workers):
    import torch

    def collate(samples):
        return {"sum": torch.tensor(sum(sample.pop("i") for sample in samples))}

    source = [{"i": i} for i in range(4)]
    batches = list(bk.Loader(source, 2, collate_fn=collate, **workers))
    assert [everything(b)[:2] for b in batches] == [({"sum": 1}, [0, 1]), ({"sum": 5}, [2, 3])]
    assert type(batches[0]["sum"]) is np.ndarray
    assert source[0] == {"i": 0}


@pytest.mark.parametrize("pack", [lambda *parts: parts, lambda *parts: dict(enumerate(parts))])
def test_arrays_that_collate_fn_lists_and_refills_stay_as_they_were(pack, workers):
    buffers = [np.zeros(1), np.zeros(2)]

    def collate(samples):
        for buffer, sample in zip(buffers, samples):
            buffer[:] = sample
        return pack(buffers, buffers[0], ["a", "b"])

    batches = list(bk.Loader(range(4), 2, collate_fn=collate, **workers))
    assert [[array.tolist() for array in batch[0]] for batch in batches] == [
        [[0], [1, 1]],
        [[2], [3, 3]],
    ]
    assert [(batch[1].tolist(), batch[2]) for batch in batches] == [
        ([0], ["a", "b"]),
        ([2], ["a", "b"]),
    ]


def test_a_transform_that_works_in_place_leaves_the_source_alone(any_pool):
    def double(sample):
        sample["x"] *= 2
        sample["tags"].append("new")
        return sample

    source = [{"x": np.ones(2), "tags": []}]
    loader = bk.Loader(source, transform=double, **any_pool)
    assert plain(list(loader)) == plain(list(loader)) == [{"x": [[2, 2]], "tags": [["new"]]}]


def test_a_batch_never_aliases_the_source(workers):
    row = np.arange(3)
    for options in ({}, {"collate_fn": lambda rows: rows[0]}, {"fields": {"": bk.Keep()}}):
        (batch,) = bk.Loader([row], **options, **workers)
        batch[0] += 1
        assert row.tolist() == [0, 1, 2]


def test_a_source_that_grows_is_read_whole_in_the_next_pass(workers):
    source = [1, 2]
    loader = bk.Loader(source, 4, **workers)
    assert plain(list(loader)) == [[1, 2]]
    source.append(3)
    assert plain(list(loader)) == [[1, 2, 3]]


def test_a_copy_of_a_running_loader_goes_on_by_itself():
    loader = bk.Loader([{"i": i} for i in range(6)], 2, shuffle=True, num_workers=1)
    next(iter(loader))
    copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert indices(copies[0]) == indices(copies[1]) == indices(loader)


def test_ten_billion_rows_start_and_resume_in_little_memory():
    done = run_python("""
        import json, resource
        import batchkit as bk

        def make():
            return bk.Loader(range(10**10), 64, shuffle=True)

        first = next(iter(make()))
        middle = make().replay(0, 10**10 // 128)
        loader = make()
        halfway = {"position": 5 * 10**9, "step": 10**10 // 128}
        loader.load_state_dict({**loader.state_dict(), **halfway})
        peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
        print(json.dumps([first.tolist(), middle.tolist(), next(iter(loader)).tolist(), peak]))
    """)
    first, middle, resumed, (peak,) = json.loads(done.stdout)
    assert resumed == middle
    assert len({*first, *middle}) == 128
    assert max(first) > 5 * 10**9
    assert int(peak.split()[1]) < 100_000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"pool": bk.Threads()}, "pool cannot be used with num_workers=0"),
        ({"timeout": 1}, "timeout cannot be used with num_workers=0"),
        ({"shuffle": True, "sampler": [0]}, "shuffle=True cannot be used with a sampler"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "batch_size cannot"),
        ({"drop_last": True, "batch_sampler": [[0]]}, "drop_last cannot"),
        ({"sampler": [0], "batch_sampler": [[0]]}, "sampler cannot"),
        ({"drop_last": True, "pad_last": True}, "drop_last cannot be used with pad_last"),
        ({"fields": {}, "collate_fn": list}, "fields cannot be used with collate_fn"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": None}, "batch_size must be an integer"),
        ({"num_workers": "all"}, "num_workers"),
        ({"shard": True}, "shard must be"),
        ({"num_workers": 1, "pool": bk.Threads}, "pool must be"),
        ({"transform": [len]}, "a transform is a function"),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        bk.Loader([1], **arguments)


def test_timeout_zero_means_none():
    assert plain(list(bk.Loader([1], timeout=0))) == [[1]]


def test_a_collate_fn_that_works_in_place_changes_neither_the_source_nor_a_real_row(workers):
    def double(samples):
        return np.stack([sample.__imul__(2) for sample in samples])

    loader = bk.Loader([np.ones(1)], 3, pad_last=True, collate_fn=double, **workers)
    assert plain(list(loader)) == plain(list(loader)) == [[[2], [2], [2]]]
