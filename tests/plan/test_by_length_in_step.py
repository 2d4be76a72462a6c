"""ByLength with together, floats, drop_last and ByFile."""

import itertools
import json
import pickle
import random
import zlib

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Concat, Mix, Subset
from tests.plan.pieces import InPieces
from tests.support import everything

LENGTHS = np.minimum(np.random.default_rng(0).lognormal(5, 1, 51_200).astype(int) + 1, 4096)
FILES = InPieces([200] * 256)
LIMITS = [{"batch_size": 16}, {"max_tokens": 8192}]
each_limit = pytest.mark.parametrize("limit", LIMITS, ids=["rows", "budget"])


def ranks(sampler, source, world, even=True, **options):
    shards = [bk.Shard(rank, world, even) for rank in range(world)]
    return [bk.Loader(source, batch_sampler=sampler, shard=own, **options) for own in shards]


def real(batches):
    return [row for batch in batches for row in batch.indices[batch.valid].tolist()]


def work_of(loaders):
    """The cells of each padded batch, a step a line."""
    return np.array([[b.size * LENGTHS[b.indices].max() for b in own] for own in loaders]).T


def slowest(work):
    return work.max(1).sum() / work.mean(1).sum()


@each_limit
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"batches_per_epoch": 900}, {"shuffle": bk.ByFile()}],
    ids=["plain", "drop_last", "cycles", "by file"],
)
def test_together_leaves_the_slowest_of_eight_ranks_near_the_mean(limit, options):
    work = work_of(ranks(bk.ByLength(LENGTHS, together=8, **limit), FILES, 8, **options))
    assert slowest(work) <= 1.15
    assert (work > work.mean(1, keepdims=True)).mean(0).max() < 0.7  # Ranks take turns to be slow.
    if "batch_size" in limit:
        assert abs(np.corrcoef(work[:, 0], np.arange(len(work)))[0, 1]) < 0.2


def test_without_together_the_slowest_rank_has_far_more_work():
    assert slowest(work_of(ranks(bk.ByLength(LENGTHS, batch_size=16), FILES, 8))) > 2.5


@each_limit
@pytest.mark.parametrize("world", [2, 8])
def test_by_file_each_piece_is_read_by_one_rank_in_one_stretch(limit, world):
    loaders = ranks(bk.ByLength(LENGTHS, **limit), FILES, world, shuffle=bk.ByFile())
    read = padded = 0
    for own in loaders:
        batches = [batch.indices for batch in own]
        padded += sum(len(rows) * LENGTHS[rows].max() for rows in batches)
        pieces = [np.unique(FILES.piece_of(rows)) for rows in batches]
        steps, pieces = np.repeat(range(len(pieces)), list(map(len, pieces))), np.hstack(pieces)
        spans = [np.ptp(steps[pieces == piece]) for piece in np.unique(pieces)]
        assert max(spans) <= len(batches) * 2 / 7  # Two windows, of eight or seven in a lane.
        read += len(spans)
    assert read <= 1.05 * 256
    assert LENGTHS.sum() > 0.8 * padded


def test_by_file_a_rank_gets_all_lanes_of_local_files(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {row}}}\n' for row in range(6400)))
    source, sampler = bk.sources.JsonLines(tmp_path), bk.ByLength(LENGTHS[:6400], batch_size=8)
    seen = [real(own) for own in ranks(sampler, source, 8, shuffle=bk.ByFile())]
    assert sorted(itertools.chain(*seen)) == list(range(6400))
    assert min(len({row // 100 for row in rows}) for rows in seen) >= 60


def any_program(draw):
    counts = [draw.choice([0, 1, 5, 30, 90]) for _ in range(draw.randint(0, 12))]
    source = InPieces([*counts, draw.randint(2, 30)])
    if draw.random() < 0.2:
        source = Concat([Subset(source, range(len(source) - 1, -1, -1)), InPieces([3])])
    unit, kinds = draw.choice([1, 1, 0.013]), draw.choice([[0, 1, 2, 9], range(41), [40] * 9 + [1]])
    lengths = np.array(draw.choices(kinds, k=len(source))) * unit
    if draw.random() < 0.3:
        lengths.sort()
    size, budget = draw.randint(1, 7), draw.choice([40, 70, 300]) * unit
    size, budget = draw.choice([(size, None), (None, budget), (size, budget)])
    together = draw.choice([1, 2, 3, 8])
    sampler = bk.ByLength(lengths, batch_size=size, max_tokens=budget, together=together)
    by = bk.ByFile(draw.choice([1, 4, 32]), draw.choice([1, 2, 3, 8]))
    options = {"shuffle": draw.random() < 0.7 and by, "drop_last": draw.random() < 0.3}
    return source, lengths, size, budget, together, sampler, options


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_any_program_keeps_its_limits_and_resumes_on_other_ranks(first):
    for draw in map(random.Random, range(first, first + 40)):
        source, lengths, size, budget, together, sampler, options = any_program(draw)
        whole = bk.Loader(source, batch_sampler=sampler, **options)
        count, only_full = len(whole), options["drop_last"] and not budget
        epochs = [list(whole) for _ in range(2)]
        for batches in epochs:
            assert len(batches) == count
            kept = len(source) - (len(source) % (size * together) if only_full else 0)
            assert len(set(real(batches))) == len(real(batches)) == kept
            for batch in batches:
                assert (size if only_full else 1) <= batch.size <= (size or len(source))
                assert not budget or batch.size * lengths[batch.indices].max() <= budget
        if not count:
            continue

        world, later, even = draw.randint(2, 4), draw.randint(1, 5), draw.random() < 0.8
        before = ranks(sampler, source, world, even, **options)
        done = draw.randint(0, max(len(before[-1]) - 1, 0))
        seen = [row for own in before for row in real(itertools.islice(own, done))]
        state = json.loads(json.dumps(before[0].state_dict()))
        steps = set()
        for own in ranks(sampler, source, later, even, **options):
            own.load_state_dict(state)
            length = len(own)
            rest = [] if options["drop_last"] and length == done else list(own)
            assert length == done + len(rest)
            for batch in rest[-2:]:
                assert everything(own.replay(0, batch.step)) == everything(batch)
            steps.add(length)
            seen += real(rest)
        assert len(steps) == 1 or not even
        given = count - (count - done * world) % later * options["drop_last"]
        assert sorted(seen) == sorted(real(epochs[0][:given]))

        stream = [batch for batches in epochs for batch in batches]
        per_epoch = len(stream) // (2 * world)
        if per_epoch:
            cycled = ranks(sampler, source, world, batches_per_epoch=per_epoch, **options)
            found = [[*own, *own] for own in cycled]
            for at, step in enumerate(zip(*found)):
                assert sorted(real(step)) == sorted(real(stream[at * world :][:world]))
            assert everything(cycled[1].replay(1, per_epoch - 1)) == everything(found[1][-1])


@pytest.mark.parametrize("shuffle", [False, bk.ByFile(2, 2)])
def test_last_batches_are_split_in_place_of_filler(shuffle):
    sampler, source = bk.ByLength(LENGTHS[:200], batch_size=6, together=2), InPieces([20] * 10)
    for world in (3, 5, 7):
        whole = [list(own) for own in ranks(sampler, source, world, shuffle=shuffle)]
        assert all(batch.valid.all() for batch in itertools.chain(*whole))
        assert sorted(real(itertools.chain(*whole))) == list(range(200))
        for own, batches in zip(ranks(sampler, source, world, shuffle=shuffle), whole):
            list(itertools.islice(own, len(batches) - 1))
            own.load_state_dict(own.state_dict())
            assert list(map(everything, own)) == [everything(batches[-1])]


@pytest.mark.parametrize("shuffle", [False, bk.ByFile()])
def test_drop_last_leaves_out_other_rows_in_each_epoch(shuffle):
    sampler = bk.ByLength(range(100), batch_size=8)
    loader = bk.Loader(InPieces([100]), batch_sampler=sampler, drop_last=True, shuffle=shuffle)
    left = [set(range(100)) - set(real(loader)) for _ in range(10)]
    assert {len(rows) for rows in left} == {4}
    assert len(set().union(*left)) > 25


def test_a_state_after_the_last_full_step_leads_to_the_next_epoch():
    sampler = bk.ByLength(range(100), batch_size=10)
    running, resumed = (ranks(sampler, InPieces([100]), 4, drop_last=True)[0] for _ in range(2))
    list(itertools.islice(running, 2))
    resumed.load_state_dict(running.state_dict())
    assert [batch.epoch for batch in resumed] == [1, 1]


def test_seconds_are_batched_within_a_budget_of_seconds():
    seconds = [0.25, 0.5, 0.0, 1.25, 0.25, 0.125, 0.5]
    assert list(bk.ByLength(seconds, max_tokens=1.5, shuffle=False)) == [[3], [1, 6, 0], [4, 2, 5]]
    assert list(bk.ByLength([0, 0], max_tokens=0.5, shuffle=False)) == [[0], [1]]
    with pytest.raises(ValueError, match=r"row 3 has length 1\.25, more than max_tokens=1\.2"):
        bk.ByLength(seconds, max_tokens=1.2)


def test_a_state_is_refused_where_the_batches_would_differ():
    def loader(lengths=LENGTHS[:99] / 7, together=1, pieces=(33, 33, 33), **options):
        sampler = bk.ByLength(lengths, batch_size=2, together=together)
        return bk.Loader(InPieces(pieces), batch_sampler=sampler, **options)

    loaders = [
        loader(),
        loader(LENGTHS[:99] / 7 + 0.01),
        loader(together=2),
        loader(drop_last=True),
        loader(shuffle=bk.ByFile()),
        loader(shuffle=bk.ByFile(lanes=2)),
        loader(shuffle=bk.ByFile(), pieces=(9, 90)),
    ]
    for one, other in itertools.permutations(loaders, 2):
        with pytest.raises(bk.StateError, match="order="):
            other.load_state_dict(one.state_dict())
    assert real(pickle.loads(pickle.dumps(loaders[4]))) == real(loaders[4])


def test_the_orders_that_saved_states_count_in_never_change():
    found = []
    for limit, shuffle in itertools.product(LIMITS, [False, bk.ByFile(16, 4)]):
        sampler = bk.ByLength(np.arange(6007) ** 2 % 997 / 2, together=8, **limit)
        options = {"shuffle": shuffle, "drop_last": True, "seed": 1}
        rows = real(ranks(sampler, InPieces([100] * 60 + [7]), 3, **options)[1])
        found.append(zlib.crc32(repr(rows).encode()))
    assert found == [1740613818, 1166496747, 610687961, 109005698]


@pytest.mark.parametrize(
    "source, sorts, words",
    [(InPieces([9]), False, "Leave one of the two out"), (Mix([InPieces([9])], [1]), True, "Mix")],
)
def test_what_cannot_be_grouped_by_file_is_refused(source, sorts, words):
    sampler = bk.ByLength(range(9), batch_size=2, shuffle=sorts)
    with pytest.raises(ValueError, match=words):
        bk.Loader(source, batch_sampler=sampler, shuffle=bk.ByFile())
