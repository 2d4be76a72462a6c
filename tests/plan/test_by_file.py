"""ByFile's order: every row once, few pieces at a time, and each piece on one machine."""

import copy
import itertools
import json
import logging
import pickle
import random
import tracemalloc
import zlib

import numpy as np
import pytest

import batchkit as bk
from batchkit._random import _mixing
from batchkit.sources import Concat, Mix, Subset, Tokens
from batchkit.transforms import Filter
from tests.plan.pieces import InPieces
from tests.support import everything


def loader(source, size=16, rank=0, world=1, by=None, even=True, **options):
    shard = bk.Shard(rank, world, even)
    return bk.Loader(source, size, shuffle=by or bk.ByFile(), shard=shard, **options)


def indices(batches):
    return [row for batch in batches for row in batch.indices[batch.valid].tolist()]


def values(batches):
    return np.concatenate([batch["row"][batch.valid] for batch in batches])


def noisy(sample):
    return {**sample, "noise": bk.rng().random()}


def most_live(pieces, width):
    """The most pieces that have had their first step and not yet their last."""
    steps = np.arange(len(pieces)) // width
    firsts = np.sort(steps[np.unique(pieces, return_index=True)[1]])
    lasts = np.sort(steps[::-1][np.unique(pieces[::-1], return_index=True)[1]])
    return (firsts.searchsorted(firsts, "right") - lasts.searchsorted(firsts)).max()


@pytest.mark.parametrize("lanes", [1, 3, 8])
def test_the_order_is_pieces_end_to_end_in_lanes_and_windows_and_steps_sorted_by_lane(lanes):
    source, by = InPieces([60] * 200), bk.ByFile(4 * lanes, lanes)
    order = values(loader(source, 1, by=by))
    line = np.concatenate([order[lane::lanes] for lane in range(lanes)])
    pieces = source.piece_of(line)
    # A window ends where all before it are the first rows of the line, with the pieces end to end.
    laid = np.argsort([np.flatnonzero(pieces == piece).mean() for piece in range(200)])
    assert abs(np.corrcoef(laid, np.arange(200))[0, 1]) < 0.3
    ends = np.zeros(len(line), bool)
    seen, broken = np.zeros((200, 60), bool), set()
    for at, (piece, row) in enumerate(zip(pieces, line % 60)):
        seen[piece, row] = True
        broken = broken - {piece} if seen[piece].all() else broken | {piece}
        ends[at] = len(broken) <= 1 and all(seen[p, : seen[p].sum()].all() for p in broken)
    for lane in np.split(ends, lanes):
        assert lane[-1]
        assert any(lane[first::240].all() for first in range(240))
    ranks = [loader(source, 10, rank, 3, by) for rank in range(3)]
    for number, step in enumerate(zip(*ranks)):
        positions = sorted(range(30 * number, 30 * number + 30), key=lambda at: at % lanes)
        assert indices(step) == order[positions].tolist()


def test_the_defaults_keep_few_files_live_and_many_in_a_batch():
    source = InPieces([200] * 1024)
    pieces = source.piece_of(values(loader(source, 256)))
    assert 32 <= most_live(pieces, 256) <= 51
    assert 36 <= np.mean([len(set(batch)) for batch in pieces.reshape(-1, 256).tolist()]) <= 40


@pytest.mark.parametrize("machines, times", [(2, 1.0), (3, 1.26), (8, 1.01), (16, 2.01)])
def test_machines_together_read_each_file_about_once(machines, times):
    source = InPieces(np.random.default_rng(0).integers(100, 140, 1024))
    shares = [values(loader(source, 1536 // machines, rank, machines)) for rank in range(machines)]
    read = sum(len(np.unique(source.piece_of(rows))) for rows in shares)
    assert read / 1024 == pytest.approx(times, abs=0.011)


def test_the_lanes_take_turns_to_need_new_pieces():
    source = InPieces([400] * 256)
    firsts = np.unique(source.piece_of(values(loader(source, 256))), return_index=True)[1]
    new = np.bincount(firsts // 256)
    assert new[0] >= 16
    assert new[2:].max() <= 8


def test_many_small_pieces_among_large_ones_do_not_crowd_into_one_window():
    source = InPieces([20_000] * 4 + [20] * 2000)
    assert most_live(source.piece_of(values(loader(source, 64))), 64) <= 51


def test_rows_are_mixed_within_their_pieces_and_anew_for_each_seed_and_epoch():
    source = InPieces([1000] * 64)
    running = loader(source, 256)
    orders = [values(running), values(running), values(loader(source, 256, seed=1))]
    for one, other in itertools.combinations(orders, 2):
        assert (one == other).mean() < 0.01
        assert abs(np.corrcoef(one.argsort(), other.argsort())[0, 1]) < 0.4
    # Neighbouring rows of a file meet in a batch no more often than any two of one window.
    steps = orders[0].argsort() // 256
    assert (steps[1:] == steps[:-1]).mean() < 2 * 32 / 3000


def any_source(draw, depth=0):
    kind = draw.choice(["pieces", "subset", "concat"]) if depth < 3 else "pieces"
    if kind == "pieces":
        counts = [draw.choice([0, 1, 2, 9, 70]) for _ in range(draw.randint(0, 9))]
        return InPieces([*counts, draw.randint(1, 30)])
    inner = any_source(draw, depth + 1)
    if kind == "concat":
        plain = {"row": np.arange(draw.randint(0, 9))}
        return Concat(draw.sample([inner, any_source(draw, depth + 1), plain], 3))
    rows = range(len(inner))
    some = draw.choices(rows, k=draw.randint(1, 90))
    return Subset(inner, draw.choice([rows[len(rows) // 3 :: 2], rows[::-1], some, sorted(some)]))


@pytest.mark.parametrize("seed", range(0, 120, 30))
def test_any_source_gives_every_row_once_and_the_same_steps_on_any_ranks(seed):
    for draw in map(random.Random, range(seed, seed + 30)):
        source = any_source(draw)
        if draw.random() < 0.4:
            parts = [source, any_source(draw), {"row": np.arange(5)}, InPieces([50, 90])]
            weights = [draw.randint(0, 3), draw.randint(0, 3), draw.randint(0, 1), 2]
            source = Mix(parts, weights, length=draw.choice([None, draw.randint(1, 400)]))
        by = bk.ByFile(draw.choice([1, 3, 32, 10**30]), draw.choice([1, 2, 3, 8, 1000]))
        world, size, epoch = draw.randint(2, 4), draw.randint(5, 40), draw.randrange(3)
        runs = [loader(source, size * world, by=by)]
        runs += [loader(source, size, rank, world, by) for rank in range(world)]
        for running in runs:
            running.set_epoch(epoch)
        whole, *ranks = map(list, runs)
        assert sorted(indices(whole)) == list(range(len(source)))
        assert [len(steps) for steps in ranks] == [len(runs[1])] * world
        steps = list(map(indices, zip(*ranks)))
        same = len(steps) - 2 * (len(whole) > 1 and whole[-1].size < world)  # The others borrow.
        assert steps[:same] == [indices([batch]) for batch in whole[:same]]
        assert sorted(itertools.chain(*steps[same:])) == sorted(indices(whole[same:]))


@pytest.mark.parametrize("even, steps", [(True, [3, 3, 3]), (False, [3, 2, 2])])
def test_a_rank_without_a_last_row_borrows_or_stops(even, steps):
    ranks = [loader(InPieces([12, 13]), 4, rank, 3, even=even) for rank in range(3)]
    batches = list(map(list, ranks))
    assert list(map(len, batches)) == list(map(len, ranks)) == steps
    assert sorted(indices(itertools.chain(*batches))) == list(range(25))


def test_a_rows_draws_depend_on_neither_the_ranks_nor_the_batch_size_nor_the_workers():
    def draws(world, size, **options):
        source = InPieces([13] * 9)
        ranks = [loader(source, size, r, world, transform=noisy, **options) for r in range(world)]
        pairs = (zip(b["row"][b.valid], b["noise"][b.valid]) for b in itertools.chain(*ranks))
        return dict(itertools.chain(*pairs))

    alone = draws(1, 1)
    assert len(set(alone.values())) == 117
    # A sampler's rows are not sorted by lane, and keep their positions.
    sampled = bk.Loader(InPieces([117]), 117, sampler=list(alone), transform=noisy).peek()
    assert list(alone.values()) == sampled["noise"].tolist()
    assert alone == draws(3, 5) == draws(1, 64, num_workers=2, pool=bk.Threads())


@pytest.mark.parametrize("per_epoch", [None, 50])
def test_a_state_is_one_position_from_which_other_ranks_go_on(per_epoch):
    source, options = InPieces([30, 7] * 10), {"batches_per_epoch": per_epoch}
    before = [loader(source, 8, rank, 4, **options) for rank in range(4)]
    seen = [row for rank in before for row in indices(itertools.islice(rank, 5))]
    states = [json.loads(json.dumps(rank.state_dict())) for rank in before]
    assert states == [states[0]] * 4
    assert states[0]["position"] == 160
    for rank in range(3):
        after = loader(source, 7, rank, 3, **options)
        after.load_state_dict(states[0])
        batches = list(itertools.islice(after, 10))
        assert everything(after.replay(0, 9)) == everything(batches[4])
        seen += indices(batches)
    assert sorted(seen) == list(range(370))


def test_a_state_does_not_pass_for_another_order_of_the_same_rows():
    state = loader(InPieces([10, 30])).state_dict()
    for other in (
        loader(InPieces([20, 20])),
        loader(InPieces([10, 30]), by=bk.ByFile(lanes=4)),
        loader(InPieces([10, 30]), by=bk.ByFile(at_once=16)),
        bk.Loader(InPieces([10, 30]), 16, shuffle=True),
    ):
        with pytest.raises(bk.StateError, match="order="):
            other.load_state_dict(state)


def test_a_copy_of_a_running_loader_goes_on_alike():
    running = loader(Mix([Subset(InPieces([90] * 4), range(359, 0, -2)), InPieces([9])], [3, 1]))
    list(running)
    copies = copy.deepcopy(running), pickle.loads(pickle.dumps(running))
    assert indices(copies[0]) == indices(copies[1]) == indices(running)


def test_the_order_never_changes():
    def checksum(source, **options):
        batches = itertools.islice(loader(source, 50, 1, 3, seed=3, **options), 30)
        return zlib.crc32(np.array(indices(batches), "<i8").tobytes())

    uneven = InPieces(np.arange(5000) * 7919 % 1001)
    parts = [uneven, InPieces([100, 70, 50]), {"row": np.arange(500)}, InPieces([1] * 5000)]
    assert [
        checksum(uneven),
        checksum(uneven, by=bk.ByFile(5, 3)),
        checksum(InPieces([10**9] * 1000)),
        checksum(Subset(uneven, np.arange(9000) * 104729 % len(uneven))),
        checksum(Concat(parts)),
        checksum(Mix(parts, [4, 3, 2, 1], length=4000, shuffle=False)),
    ] == [468848207, 2867269361, 2967237420, 4063420305, 1955487877, 344304787]


def test_cycles_each_hold_every_row_in_a_new_order():
    source = InPieces([11] * 9)
    running = loader(source, 9, batches_per_epoch=11)
    first, second = indices(running), indices(running)
    assert sorted(first) == sorted(second) == list(range(99))
    assert first != second
    counts = np.bincount(indices(loader(source, 50, batches_per_epoch=99)))
    assert counts.tolist() == [50] * 99


@pytest.mark.parametrize(
    "options", [{"shuffle_window": 100}, {"transform": Filter(lambda sample: sample["row"] >= 0)}]
)
def test_filters_and_windows_leave_each_rank_its_own_pieces(options):
    source = InPieces([50] * 64)
    shares = [values(loader(source, 20, rank, 2, even=False, **options)) for rank in range(2)]
    assert sorted(np.concatenate(shares)) == list(range(3200))
    assert [len(set(source.piece_of(rows))) for rows in shares] == [32, 32]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda source: Concat(
            [Subset(source, range(20_000)), Subset(source, range(30_000, 51_200))]
        ),
        lambda source: Subset(source, range(5, 51_200, 3)),
        lambda source: Subset(source, np.arange(51_200) % 7 > 0),
        lambda source: Subset(source, np.random.default_rng(0).permutation(51_200)[:40_000]),
        lambda source: Concat([{"row": np.zeros(9, int)}, Subset(source, range(51_199, 0, -1))]),
    ],
    ids=["concat", "range", "mask", "random split", "with rows in memory"],
)
def test_pieces_are_found_through_concat_and_subset(wrap):
    source = InPieces([200] * 256)
    shares = [source.piece_of(values(loader(wrap(source), 128, rank, 2))) for rank in range(2)]
    # Five in each of four lanes, the next window's, and those that two lanes share.
    assert max(most_live(pieces, 128) for pieces in shares) <= 20 + 8 + 3
    assert sum(len(np.unique(pieces)) for pieces in shares) <= 258


@pytest.mark.main_env
@pytest.mark.parametrize("over", ["files", "documents", "combined documents"])
def test_pieces_are_found_through_tokens(tmp_path, over):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number in range(24):
        tokens = np.full((40, 10), number, np.uint16)
        tokens.tofile(tmp_path / f"{number:02}.bin")
        pq.write_table(pa.table({"input_ids": list(tokens)}), tmp_path / f"{number:02}.parquet")
    documents = bk.sources.Arrow(tmp_path / "*.parquet")
    if over == "combined documents":
        documents = Concat([Subset(documents, range(400)), Subset(documents, range(400, 960))])
    source = Tokens(tmp_path / "*.bin", 8, dtype="u2") if over == "files" else Tokens(documents, 8)
    batches = list(loader(source, 10, by=bk.ByFile(4, 2)))
    assert sorted(indices(batches)) == list(range(1200))
    assert 4 <= most_live(np.concatenate([b["input_ids"][:, 0] for b in batches]), 10) <= 8


def test_the_places_of_a_mix_are_found_from_their_turns():
    for counts in [3, 0, 5, 1], [0, 7], [7, 0], [1, 1, 1], [10**15, 3 * 10**15 + 1, 12345]:
        places = np.random.default_rng(0).integers(0, sum(counts), 200)
        assert (_mixing.places_in_evenly(*_mixing.evenly(places, counts), counts) == places).all()


@pytest.mark.parametrize("length", [None, 9600])
def test_a_mix_keeps_its_pattern_and_reads_each_source_by_file(length):
    parts = [InPieces([100] * 192), InPieces([50] * 100, first=10**6)]
    mix = Mix(parts, [2, 1], length=length)
    ranks = [loader(mix, 48, rank, 2, bk.ByFile(8, 4)) for rank in range(2)]
    for epoch in range(2):
        shares = list(map(list, ranks))
        for batch in itertools.chain(*shares):
            sources, rows = mix.locate(batch.indices, epoch)
            assert (batch["row"] == rows + 10**6 * sources).all()
            assert sources.sum() == 16
        pieces = [parts[0].piece_of(rows[rows < 10**6]) for rows in map(values, shares)]
        assert max(most_live(own, 32) for own in pieces) <= 8
        assert len(set(pieces[0]) & set(pieces[1])) <= 1


def test_a_source_that_starts_over_in_a_mix_gives_all_its_rows_before_any_again():
    mix = Mix([InPieces([100] * 12), InPieces([50] * 4, 10**6), InPieces([3, 7], -10)], [1, 1, 1])
    rows = values(loader(mix, 1))
    for own, length in (rows[rows >= 10**6], 200), (rows[rows < 0], 10):
        cycles = own.reshape(-1, length).tolist()
        assert {len(set(cycle)) for cycle in cycles} == {length}
        assert cycles[0] != cycles[1]


@pytest.mark.parametrize(
    "weights, world, size",
    [([1, 1], 2, 1), ([1, 1], 8, 4), ([1, 1], 16, 1), ([1, 1, 1], 3, 1), ([7, 1], 8, 1),
     ([1] * 4, 4, 1), ([1] * 8, 8, 2), ([63, 1], 16, 4)],
)  # fmt: skip
def test_every_rank_gets_every_source_of_a_mix(weights, world, size):
    mix = Mix([InPieces([20] * 8 * weight) for weight in weights], weights)
    for rank in range(world):
        order = bk.ByFile()._order(0, mix)
        steps = order.deal(len(mix), 0, 0, size, bk.Shard(rank, world), drop_last=True, again=False)
        sources = mix.locate(np.concatenate([rows for rows, *_ in steps]))[0]
        assert set(sources.tolist()) == set(range(len(weights)))


def test_a_part_that_changes_its_length_is_counted_again():
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = [{"row": -1}] * (3 + epoch)

    running = loader(Concat([Growing(), InPieces([9, 9])]))
    assert [sorted(indices(running)) for _ in range(2)] == [list(range(21)), list(range(22))]


def test_a_first_batch_and_a_resume_take_no_more_memory_for_a_billion_rows():
    def peak(rows):
        source = InPieces([rows // 1000] * 1000)
        tracemalloc.start()
        try:
            running = loader(source, 256)
            next(iter(running))
            running.skip(rows // 512)
            running.load_state_dict(running.state_dict())
            next(iter(running))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10**6)
    assert peak(10**9) < 1.1 * peak(10**6)


@pytest.mark.parametrize(
    "world, together, warning",
    [(8, None, None), (64, "8", None), (9, None, "for 9 ranks"), (128, "8", "for 16 machines")],
)
def test_more_machines_than_lanes_get_one_warning(caplog, monkeypatch, world, together, warning):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", together or "")
    running = loader(Mix([InPieces([50] * 4)] * 2, [1, 1]), 4, 0, world)
    with caplog.at_level(logging.WARNING):
        list(running), list(running)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_users_source_may_have_attributes_of_any_name():
    class Own(InPieces):
        _stored = "rows"

    assert sorted(indices(bk.Loader(Own([9]), 4, shuffle=True))) == list(range(9))


FILES = InPieces([5, 5])


@pytest.mark.parametrize(
    "source, options, error, words",
    [
        (range(9), {}, bk.SourceError, "Pass shuffle=True"),
        (Mix([range(9), Concat([range(3)])], [1, 1]), {}, bk.SourceError, "Pass shuffle=True"),
        (Tokens(np.arange(99), 4), {}, bk.SourceError, "Pass shuffle=True"),
        (iter(range(9)), {}, ValueError, "ByFile.* a stream"),
        (FILES, {"sampler": [1]}, ValueError, "ByFile.* a sampler"),
        (Mix([Mix([FILES], [1], shuffle=False)], [1]), {}, ValueError, "Leave that argument out"),
        (Concat([Mix([FILES], [1])]), {}, ValueError, "Mix inside a Concat"),
        (Subset(Mix([FILES], [1]), [1]), {}, ValueError, "Mix inside a Subset"),
        (FILES, {"shuffle": bk.ByFile}, TypeError, r"like bk.ByFile\(\)"),
        (FILES, {"shuffle": False, "sampler": bk.ByFile()}, ValueError, "as shuffle="),
        (FILES, {"shuffle": False, "batch_sampler": bk.ByFile()}, ValueError, "as shuffle="),
    ],
)
def test_what_cannot_be_shuffled_by_file_is_refused(source, options, error, words):
    with pytest.raises(error, match=words):
        bk.Loader(source, **{"shuffle": bk.ByFile(), **options})


@pytest.mark.parametrize("given", [{"at_once": 0}, {"lanes": 0}, {"lanes": 1.5}, {"lanes": 10**9}])
def test_bad_settings_are_refused_by_name(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        bk.ByFile(**given)


def test_a_source_without_rows_has_no_batches():
    assert list(loader(InPieces([0, 0]))) == []
    with pytest.raises(bk.SourceError, match="empty"):
        list(loader(Subset(FILES, []), batches_per_epoch=1))
