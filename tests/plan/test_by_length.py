import copy
import itertools
import json
import math
import pickle
import zlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchkit as bk
from tests.support import Rows, everything, indices, plain

LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 203).astype(int)
ROWS = [{"ids": [row + 1] * length} for row, length in enumerate(LENGTHS)]
PAD = {"ids": bk.Pad(mask="mask")}
LIMITS = [{"batch_size": 8}, {"max_tokens": 400}]
each_limit = pytest.mark.parametrize("limit", LIMITS, ids=["rows", "budget"])


def loader(limit=LIMITS[1], source=ROWS, **options):
    return bk.Loader(source, batch_sampler=bk.ByLength(LENGTHS, **limit), fields=PAD, **options)


def state_after(steps, made):
    assert len(list(itertools.islice(made, steps))) == steps
    return json.loads(json.dumps(made.state_dict()))


def real_rows(batches):
    return [row for batch in batches for row in batch.indices[batch.valid].tolist()]


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 60) | st.integers(0, 3), max_size=80),
    st.sampled_from([1, 2**22 + 1, 2**40 + 1]),
    st.none() | st.integers(1, 12),
    st.integers(60, 300),
    st.booleans(),
)
def test_every_epoch_has_each_row_once_within_the_limits(lengths, unit, size, budget, shuffle):
    lengths = [length * unit for length in lengths]
    sampler = bk.ByLength(lengths, batch_size=size, max_tokens=budget * unit, shuffle=shuffle)
    for _ in range(3):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        for batch in batches:
            assert 1 <= len(batch) <= (size or len(lengths))
            assert len(batch) * max(lengths[row] for row in batch) <= budget * unit


def test_only_one_batch_is_short_and_equal_lengths_use_the_whole_budget():
    assert sorted(map(len, bk.ByLength(LENGTHS, batch_size=8))) == [3] + [8] * 25
    assert list(map(len, bk.ByLength([10] * 30, max_tokens=100))) == [10] * 3


def test_without_shuffle_the_longest_come_first_in_every_epoch():
    sampler = bk.ByLength([1, 5, 2, 5, 9, 2, 2], max_tokens=10, shuffle=False)
    made = bk.Loader(range(7), batch_sampler=sampler, seed=3)
    for _ in range(2):
        assert plain(list(made)) == [[4], [1, 3], [2, 5, 6, 0]]


@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"max_tokens": 8192}])
def test_little_is_padding_while_members_and_order_change(limit):
    lengths = np.minimum(np.random.default_rng(0).lognormal(4.5, 1, 7000).astype(int), 3000)
    sampler = bk.ByLength(lengths, **limit)
    first, second = list(sampler), list(sampler)
    widths = [[lengths[batch].max() for batch in epoch] for epoch in (first, second)]
    assert lengths.sum() > 0.9 * np.dot(widths[0], list(map(len, first)))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.1 * len(first)
    assert abs(np.corrcoef(*widths)[0, 1]) < 0.3


def test_the_order_that_saved_states_count_in_never_changes():
    lengths = np.arange(5000) ** 2 % 997
    found = []
    for limit in ({"batch_size": 7}, {"max_tokens": 3000}):
        made = bk.Loader(range(5000), batch_sampler=bk.ByLength(lengths, **limit), seed=1)
        made.set_epoch(2)
        found.append(zlib.crc32(repr([batch.tolist() for batch in made]).encode()))
    assert found == [3405675733, 735521407]


def test_the_loaders_seed_and_epoch_decide_the_order():
    made = loader()
    first, second = indices(made), indices(made)
    assert first == indices(loader()) != second != indices(loader(seed=1)) != first
    made.set_epoch(0)
    assert indices(made) == first


def test_an_epoch_set_on_the_sampler_is_taken_over_but_a_pass_over_it_changes_nothing():
    sampler = bk.ByLength(LENGTHS, batch_size=8)
    made = bk.Loader(ROWS, batch_sampler=sampler, fields=PAD)
    assert list(sampler) == indices(made)
    sampler.set_epoch(5)
    assert [next(iter(made)).epoch for _ in range(2)] == [5, 6]


@pytest.mark.backend("torch")
def test_it_serves_torchs_loader_with_a_new_order_each_pass():
    from torch.utils.data import DataLoader

    theirs = DataLoader(range(len(ROWS)), batch_sampler=bk.ByLength(LENGTHS, max_tokens=400))
    ours = loader()
    assert len(theirs) == len(ours)
    for _ in range(2):
        assert plain(list(theirs)) == indices(ours)


def test_backends_and_workers_give_the_same_batches(backend):
    wanted = list(map(everything, loader()))
    with loader(backend=backend, num_workers=2, pool=bk.Threads()) as made:
        assert list(map(everything, made)) == wanted


def test_processes_give_the_same_batches_and_random_draws():
    def noisy(row):
        return {**row, "noise": bk.rng().random()}

    with loader(transform=noisy, num_workers=2) as made:
        assert list(map(everything, made)) == list(map(everything, loader(transform=noisy)))


@each_limit
@pytest.mark.parametrize("world", [2, 3, 7, 40])
def test_ranks_take_the_same_steps_and_each_row_counts_once(limit, world):
    loaders = [loader(limit, shard=bk.Shard(rank, world)) for rank in range(world)]
    whole = loader(limit)
    steps = math.ceil(len(whole) / world)
    for _ in range(2):
        ranks = [list(made) for made in loaders]
        assert {*map(len, ranks), *map(len, loaders)} == {steps}
        in_turn = [batch for step in zip(*ranks) for batch in step]
        split, batches = indices(in_turn), indices(whole)
        same = max(steps - 2, 0) * world if len(whole) % world else len(whole)
        assert split[:same] == batches[:same]
        assert np.concatenate(split).tolist() == np.concatenate(batches).tolist()
        assert all(any(set(part) <= set(batch) for batch in batches) for part in split)
        assert all(batch.valid.all() for batch in in_turn)
        assert all(made.state_dict() == loaders[0].state_dict() for made in loaders)


def test_uneven_shards_have_no_filler():
    loaders = [loader(LIMITS[0], shard=bk.Shard(rank, 4, even=False)) for rank in range(4)]
    ranks = [list(made) for made in loaders]
    assert list(map(len, loaders)) == list(map(len, ranks)) == [7, 7, 6, 6]
    assert sorted(real_rows(itertools.chain(*ranks))) == list(range(len(ROWS)))


def test_auto_takes_the_shard_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert indices(loader(shard="auto")) == indices(loader(shard=bk.Shard(1, 2)))


@each_limit
def test_a_resume_from_any_step_goes_on_and_reads_no_earlier_row(limit):
    whole = loader(limit)
    steps = len(whole)
    wanted = list(map(everything, [*whole, *whole]))
    for done in range(steps + 1):
        read = []
        source = Rows(len(ROWS), lambda row, read=read: read.append(row) or ROWS[row])
        state = state_after(done, loader(limit, source))
        read.clear()
        resumed = loader(limit, source)
        resumed.load_state_dict(state)
        assert len(read) <= 8  # These show that it is the same dataset.
        read.clear()
        rest = list(resumed)
        assert list(map(everything, rest)) == wanted[done : steps if done < steps else None]
        assert read == real_rows(rest)


@each_limit
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (4, 1)])
def test_a_resume_on_another_world_size_loses_and_repeats_nothing(limit, before, after):
    seen = []
    for rank in range(before):
        made = loader(limit, shard=bk.Shard(rank, before))
        made.set_epoch(1)
        seen += real_rows(itertools.islice(made, 3))
    state, steps = made.state_dict(), set()
    for rank in range(after):
        resumed = loader(limit, shard=bk.Shard(rank, after))
        resumed.load_state_dict(state)
        length, rest = len(resumed), list(resumed)
        assert length == 3 + len(rest) == rest[-1].step + 1
        assert everything(resumed.replay(1, 4)) == everything(rest[1])
        steps.add(length)
        seen += real_rows(rest)
    assert len(steps) == 1
    assert sorted(seen) == list(range(len(ROWS)))


@pytest.mark.parametrize(
    "other",
    [
        bk.ByLength(LENGTHS, max_tokens=401),
        bk.ByLength(LENGTHS, max_tokens=400, batch_size=9),
        bk.ByLength(LENGTHS, max_tokens=400, shuffle=False),
        bk.ByLength(LENGTHS[::-1], max_tokens=400),
        [[0], [1]],
    ],
)
def test_a_state_is_refused_by_other_settings(other):
    with pytest.raises(bk.StateError, match="batch_size=None, max_tokens=400, shuffle=True"):
        bk.Loader(ROWS, batch_sampler=other).load_state_dict(state_after(2, loader()))


@pytest.mark.parametrize("change", [1, 1000])
def test_a_position_inside_a_batch_or_past_the_end_is_refused(change):
    state, resumed = state_after(2, loader(LIMITS[0])), loader(LIMITS[0])

    def resume():
        resumed.load_state_dict({**state, "position": state["position"] + change})
        next(iter(resumed))

    with pytest.raises(bk.StateError, match="no batch of ByLength" if change == 1 else "edited"):
        resume()


@pytest.mark.parametrize("options", [{}, {"shard": bk.Shard(2, 3)}, {"batches_per_epoch": 11}])
def test_any_step_replays_on_a_fresh_loader(options):
    options = {**options, "transform": lambda row: {**row, "noise": bk.rng().random()}}
    made = loader(**options)
    for batch in [*made, *made, *made]:
        assert everything(loader(**options).replay(batch.epoch, batch.step)) == everything(batch)
    with pytest.raises(bk.StateError, match="no batch at step"):
        made.replay(0, len(made))


def test_batches_per_epoch_cuts_the_endless_stream_of_epochs():
    whole = loader()
    stream = [batch for _ in range(6) for batch in indices(whole)]
    made = loader(batches_per_epoch=5, shard=bk.Shard(1, 2))
    assert len(made) == 5
    assert [batch for _ in range(6) for batch in indices(made)] == stream[1:60:2]
    made.set_epoch(4)
    assert indices(made) == stream[41:50:2]
    resumed = loader(batches_per_epoch=5)
    resumed.load_state_dict(state_after(2, made))
    assert indices(resumed) + indices(resumed) == stream[54:62]


def test_a_far_epoch_of_the_endless_stream_is_found_at_once_and_can_be_saved():
    whole, made = loader(), loader(batches_per_epoch=len(loader()))
    for each in (whole, made):
        each.set_epoch(10**9)
    resumed = loader(batches_per_epoch=3, shard=bk.Shard(0, 2))
    resumed.load_state_dict(made.state_dict())
    wanted = indices(whole)
    assert indices(made) == wanted
    assert indices(resumed) == wanted[:6:2]


def test_a_copied_sampler_or_loader_gives_the_same_batches():
    sampler, made = bk.ByLength(LENGTHS, batch_size=8), loader()
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)
    for _ in range(3):
        assert indices(copy.deepcopy(made)) == indices(made)


def test_no_rows_give_no_batches_and_cannot_cycle():
    made = bk.Loader([], batch_sampler=bk.ByLength([], max_tokens=4))
    assert (len(made), list(made)) == (0, [])
    with pytest.raises(bk.SourceError, match="empty"):
        list(bk.Loader([], batch_sampler=bk.ByLength([], batch_size=4), batches_per_epoch=1))


def test_a_million_lengths_are_planned():
    lengths = np.random.default_rng(0).integers(1, 2000, 10**6)
    made = bk.Loader(lengths, batch_sampler=bk.ByLength(lengths, max_tokens=8192))
    last = made.replay(3, len(made) - 1)
    assert 0 < len(last) * last.max() <= 8192
    assert len(made) < 1.2 * lengths.sum() / 8192


def test_lengths_come_in_any_form_and_are_left_as_they_are(backend):
    given = np.array([3, 0, 2, 7])
    forms = [
        given,
        map(int, given),
        given.astype("u1"),
        given * 1.0,
        pd.Series(given, [9, 8, 7, 6]),
    ]
    for lengths in [*forms, bk.convert(given, backend)]:
        assert list(bk.ByLength(lengths, batch_size=2, shuffle=False)) == [[3, 0], [2, 1]]
    assert given.tolist() == [3, 0, 2, 7]


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([3, 11, 12], {"max_tokens": 10}, ValueError, r"row 1 has length 11, .*=10 \(2 rows"),
        ([3], {}, ValueError, "batch_size=, max_tokens= or both"),
        ([3], {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ([3], {"max_tokens": math.inf}, ValueError, "max_tokens must be finite"),
        ([3], {"batch_size": 1, "shuffle": "no"}, TypeError, "shuffle must be"),
        ([3, -1], {"batch_size": 1}, ValueError, "row 1 has the length -1"),
        ([3], {"batch_size": 1, "together": 0}, ValueError, "together must be at least 1"),
        ([3, math.nan], {"batch_size": 1}, ValueError, "row 1 has the length nan"),
        ([3, None], {"batch_size": 1}, ValueError, "row 1 has the length None"),
        (["a text"], {"batch_size": 1}, TypeError, "one number for each row"),
        ([[1], [1, 2]], {"batch_size": 1}, TypeError, "one number for each row"),
        (np.ones((2, 2)), {"batch_size": 1}, TypeError, "one number for each row"),
        (5, {"batch_size": 1}, TypeError, "one number for each row"),
    ],
)
def test_bad_arguments_are_refused(lengths, options, error, message):
    with pytest.raises(error, match=message):
        bk.ByLength(lengths, **options)


def test_a_subclass_which_would_miss_the_loaders_seed_is_refused():
    with pytest.raises(TypeError, match="cannot be subclassed"):
        type("Mine", (bk.ByLength,), {})


def test_a_loader_refuses_lengths_that_are_not_those_of_its_rows():
    sampler = bk.ByLength([1, 2, 3], batch_size=2)
    with pytest.raises(bk.SourceError, match="3 lengths, but the source has 4 rows"):
        bk.Loader(range(4), batch_sampler=sampler)
    with pytest.raises(ValueError, match="Mix"):
        bk.Loader(bk.sources.Mix([range(9)], [1], length=3), batch_sampler=sampler)
    with pytest.raises(ValueError, match="Pass it as batch_sampler="):
        bk.Loader(range(3), sampler=sampler)
    rows = [1, 2, 3]
    made = bk.Loader(rows, batch_sampler=sampler)
    rows.append(4)
    with pytest.raises(bk.SourceError, match="the source has 4 rows"):
        list(made)
