import itertools
import random

import numpy as np
import pytest

import batchkit as bk


def numbered(rows):
    return {"row": np.arange(rows)}


def told(batch):
    return batch.epoch, batch.step, batch.indices.tolist()


def endless(loader, *, sets_epoch=False):
    for epoch in itertools.count():
        if sets_epoch:
            loader.set_epoch(epoch)
        yield from loader


def random_loader(draw):
    """A function that makes the same loader each time."""
    rows, world = draw.randint(12, 40), draw.randint(1, 3)
    options = {"seed": draw.randrange(9), "shard": bk.Shard(draw.randrange(world), world)}
    options["batches_per_epoch"] = draw.choice([None, None, 1, 5])
    if draw.random() < 0.3:
        lengths = [draw.randint(1, 9) for _ in range(rows)]
        return lambda: bk.Loader(
            numbered(rows), batch_sampler=bk.ByLength(lengths, max_tokens=20), **options
        )
    options |= draw.choice([{}, {}, {"drop_last": True}, {"pad_last": True}])
    options |= {"batch_size": draw.randint(1, 4), "shuffle": draw.random() < 0.7}
    return lambda: bk.Loader(numbered(rows), **options)


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_skip_leaves_the_loader_as_reading_those_steps_would(sets_epoch):
    for seed in range(80):
        draw = random.Random(seed)
        make = random_loader(draw)
        skipping, reading = make(), make()
        ours, theirs = endless(skipping, sets_epoch=sets_epoch), endless(reading)
        for _ in range(10):
            if draw.random() < 0.5:
                steps = draw.choice([0, 1, 2, 3, len(reading), 2 * len(reading) + 1])
                skipping.skip(steps)
                list(itertools.islice(theirs, steps))
            else:
                batch = told(next(ours))
                assert batch == told(next(theirs)) == told(skipping.replay(*batch[:2])), seed
            assert skipping.state_dict() == reading.state_dict(), seed


@pytest.mark.parametrize("pool", [bk.Threads(), bk.Processes()])
def test_a_skip_drops_what_the_workers_have_prepared(pool):
    with bk.Loader(numbered(40), 2, num_workers=2, pool=pool) as loader:
        seen = []
        for _ in range(2):
            for batch in loader:
                seen.append((batch.epoch, batch.step, int(batch["row"][0])))
                loader.skip(8)
    steps = [(0, 0), (0, 9), (0, 18), (1, 7), (1, 16)]
    assert seen == [(epoch, step, 2 * step) for epoch, step in steps]


def test_a_skip_reads_no_row_and_goes_any_distance():
    class Rows:
        def __len__(self):
            return 10**11

        def __getitem__(self, row):
            read.append(row)
            return {"row": row}

    read, loader = [], bk.Loader(Rows(), 4)
    loader.skip(10**15 + 3)
    assert not read
    assert told(next(iter(loader))) == (40_000, 3, [12, 13, 14, 15])


def test_a_pass_that_is_left_early_after_a_skip_is_followed_by_a_new_epoch():
    loader = bk.Loader(numbered(20), 2)
    batches = iter(loader)
    next(batches)
    loader.skip(3)
    assert next(batches).step == 4
    assert told(next(iter(loader)))[:2] == (1, 0)


def test_a_skip_after_a_pass_that_was_left_goes_on_from_its_last_batch():
    loader = bk.Loader(numbered(20), 2)
    list(itertools.islice(loader, 2))
    loader.skip(3)
    assert loader.peek().step == 5
    assert [batch.step for batch in loader] == [5, 6, 7, 8, 9]


def test_an_epoch_that_was_asked_for_and_skipped_is_empty():
    loader, seen = bk.Loader(numbered(6), 2), []
    for epoch in range(4):
        loader.set_epoch(epoch)
        if epoch == 1:
            loader.skip(4)
        seen.append([batch.step for batch in loader])
    assert seen == [[0, 1, 2], [], [1, 2], [0, 1, 2]]


@pytest.mark.parametrize("bad", [0, 3])
def test_a_step_that_fails_can_be_skipped(bad):
    loader = bk.Loader(numbered(5), transform=lambda row: {"x": 1 / (int(row["row"]) - bad)})
    batches = iter(loader)
    seen = [next(batches).step for _ in range(bad)]
    with pytest.raises(bk.SampleError):
        next(batches)
    loader.skip(1)
    assert seen + [batch.step for batch in batches] == [s for s in range(5) if s != bad]


def test_ranks_with_uneven_steps_skip_to_the_same_place():
    loaders = [bk.Loader(numbered(7), shard=bk.Shard(rank, 3, even=False)) for rank in range(3)]
    for loader in loaders:
        loader.skip(7)
    assert [told(loader.peek()) for loader in loaders] == [(2, 1, [row]) for row in (3, 4, 5)]


def test_a_skip_counts_steps_of_the_new_size_after_a_resume():
    first, loader = bk.Loader(numbered(20), 2), bk.Loader(numbered(20), 5)
    first.skip(3)
    loader.load_state_dict(first.state_dict())
    loader.skip(2)
    assert len(loader) == 6
    assert [told(batch) for batch in loader] == [(0, 5, [16, 17, 18, 19])]


def test_a_skip_counts_each_epoch_of_a_source_that_grows():
    class Growing:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2 + self.epoch

        def __getitem__(self, row):
            return {"row": row}

    loader, resumed = bk.Loader(Growing()), bk.Loader(Growing())
    next(iter(loader))
    loader.skip(2 + 3 + 4)
    resumed.load_state_dict(loader.state_dict())
    for each in loader, resumed:
        assert [told(batch) for batch in each] == [(3, row, [row]) for row in range(1, 5)]


@pytest.mark.parametrize(
    ("source", "options", "why"),
    [
        (iter(range(9)), {}, "a stream"),
        (range(9), {"transform": bk.transforms.Filter(bool)}, "Filter"),
        (range(9), {"shuffle_window": 4}, "shuffle_window"),
        (range(9), {"sampler": [1, 2]}, "sampler"),
    ],
)
def test_a_loader_that_would_have_to_read_says_why(source, options, why):
    with pytest.raises(TypeError, match=why):
        bk.Loader(source, **options).skip(1)


def test_a_state_whose_step_was_edited_is_refused_and_the_advice_works():
    for seed in range(40):
        draw = random.Random(seed)
        make = random_loader(draw)
        first, loader = make(), make()
        first.skip(draw.randint(1, 20))
        state, fresh = first.state_dict(), loader.state_dict()
        with pytest.raises(bk.StateError, match="has been edited"):
            loader.load_state_dict({**state, "step": state["step"] - 1})
        if not state["finished"]:
            with pytest.raises(bk.StateError, match=r"loader\.skip\(1\)"):
                loader.load_state_dict({**state, "step": state["step"] + 1})
        assert loader.state_dict() == fresh
        loader.load_state_dict(state)
        for each in first, loader:
            each.skip(1)
        assert loader.state_dict() == first.state_dict()


def test_a_state_loads_though_the_world_size_changed_under_its_loader(monkeypatch):
    loader, resumed = (bk.Loader(numbered(40), 2, shard="auto") for _ in range(2))
    with monkeypatch.context() as group:
        group.setenv("RANK", "0")
        group.setenv("WORLD_SIZE", "4")
        list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert told(resumed.peek()) == (0, 2, [16, 17])
