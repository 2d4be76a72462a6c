"""A Mix's run: its defaults, its changes, its states, and the ways back from a batch."""

import collections
import functools
import itertools
import json
import random
import re
import time

import numpy as np
import pytest

import batchkit as bk
from batchkit._random import _turns
from batchkit.sources import Concat, Mix, Source, Subset, Tokens
from tests.compatibility import samples
from tests.support import Around

APART = 10**6  # Source n has the values from n * APART on.


class Numbers(Source):
    def __init__(self, number, length, piece=37):
        self.first, self.length, self.piece = number * APART, length, piece

    def __len__(self):
        return self.length

    def read(self, rows, empty):
        return {"v": rows + self.first}

    def fingerprint(self):
        return str(self.first)

    def pieces(self):
        return np.diff(np.arange(0, self.length, self.piece), append=self.length)


def two(**options):
    return Mix({"web": Numbers(0, 300), "code": Numbers(1, 100)}, {"web": 3, "code": 1}, **options)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def values(batches):
    return [value for batch in batches for value in batch["v"].tolist()]


def after(loader, steps):
    list(itertools.islice(endless(loader), steps))
    return json.loads(json.dumps(loader.state_dict()))


def on_rank(mix, rank, size, world, **options):
    return bk.Loader(mix, size, shard=bk.Shard(rank, world), **options)


def check_cycles(drawn, length, excluded):
    """No row comes again before all others have come. ``excluded`` says from which row on."""
    seen = set()
    for row, value in drawn:
        gone = {own for own, since in excluded.items() if since <= row}
        assert value not in gone
        if len(seen | gone) == length:
            seen = set()
        assert value not in seen
        seen.add(value)


@pytest.mark.parametrize("seed", range(10))
def test_any_history_repeats_no_row_keeps_its_proportions_and_replays(seed):
    draw = random.Random(seed)
    sources = {
        f"s{n}": Numbers(n, draw.choice([3, 20, 150, 400])) for n in range(draw.randint(1, 4))
    }
    weights = {name: draw.choice([1, 2, 0.37]) for name in sources}
    mix = Mix(sources, weights, length=draw.choice([120, 240, 1200]), shuffle=draw.random() < 0.8)
    options = {"seed": seed, "shuffle": draw.choice([False, bk.ByFile(2, 2)])}
    options["batches_per_epoch"] = draw.choice([None, 7])
    if options["shuffle"]:  # In turn, ByFile would permute whole epochs.
        mix = Mix(sources, weights, length=len(mix))
    run, eras, phases, excluded, state = {}, [], [(0, weights)], collections.defaultdict(dict), None
    row, gaps = 0, []
    for _ in range(5):
        world, size = draw.choice([(1, 1), (1, 12), (2, 3), (3, 4), (4, 1)])
        make = functools.partial(on_rank, size=size, world=world, **options)
        ranks = [make(mix, rank) for rank in range(world)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        skipped = draw.choice([0, 1, 4]) * 12 // (world * size)
        for loader in ranks:
            loader.skip(skipped)
        gaps.extend(range(row, row := row + skipped * world * size))
        passes, delivered, before = list(map(endless, ranks)), [], state
        for _ in range(draw.randint(1, 12) * 12 // (world * size)):
            for rank, batch in enumerate(map(next, passes)):
                delivered.append((rank, batch))
                parts, rows = mix.locate(batch.indices, batch.epoch, batch.step)
                assert (parts * APART + rows == batch["v"]).all()
                places = row + (batch.indices - row) % len(mix)
                run.update(zip(places.tolist(), batch["v"].tolist()))
            row += world * size
        eras.append((make, before, draw.sample(delivered, min(len(delivered), 3))))
        state = json.loads(json.dumps(ranks[-1].state_dict()))

        start = max(row + draw.choice([0, 0, 5]), phases[-1][0])
        add = {f"s{len(sources)}": Numbers(len(sources), 140)} if draw.random() < 0.3 else {}
        sources = {**sources, **add}
        weights = {name: draw.choice([0, 1, 3, 0.37]) for name in sources} | {"s0": 1}
        name = draw.choice(list(sources))
        gone = draw.sample(range(1, len(sources[name])), draw.randint(0, len(sources[name]) // 3))
        for own in gone:
            excluded[name].setdefault(own, start)
        mix = mix.then(start, weights, add=add, exclude={name: gone})
        phases.append((start, weights))

    assert sorted([*run, *gaps]) == list(range(row))
    # The whole run, as a loader gives it that has known all the changes from the start.
    whole = bk.Loader(mix, 12, seed=seed, shuffle=options["shuffle"])
    order = np.empty(row, np.int64)
    for batch in itertools.islice(endless(whole), row // 12):
        order[batch.epoch * len(mix) + batch.indices] = batch["v"]
    assert order[list(run)].tolist() == list(run.values())
    for number, name in enumerate(mix.names):
        own = np.flatnonzero(order // APART == number)
        length = len(sources[name])
        check_cycles(zip(own.tolist(), (order[own] % APART).tolist()), length, excluded[name])
        if not excluded[name]:
            assert mix.used(row)[name] == pytest.approx(len(own) / length)
        wanted = draw.sample(range(length), 3)
        found = [e * len(mix) + mix.find(name, wanted, e) for e in range(row // len(mix) + 1)]
        found = np.concatenate(found)
        assert found[found < row].tolist() == own[np.isin(order[own] % APART, wanted)].tolist()
        for (start, weights), (stop, _) in itertools.pairwise(phases):
            stop = min(stop, row)
            share = weights.get(name, 0) / sum(weights.values())
            assert abs(((own >= start) & (own < stop)).sum() - share * max(stop - start, 0)) < 3
    for make, before, batches in eras:
        for rank, batch in batches:
            loader = make(mix, rank)
            if before:
                loader.load_state_dict(before)
            assert values([loader.replay(batch.epoch, batch.step)]) == values([batch])


@pytest.mark.parametrize("by_file", [False, True])
def test_the_rows_that_are_not_excluded_keep_their_order(by_file):
    def web(mix):
        bk.Loader(mix, shuffle=by_file and bk.ByFile(2, 2))  # It gives the Mix its order.
        parts, rows = mix.locate(range(len(mix)), 0)
        return rows[parts == 0].tolist()

    whole, rest = web(two(length=2000)), web(two(length=2000).then(0, exclude={"web": range(90)}))
    kept = [value for value in whole if value >= 90]
    assert rest[: len(kept)] == kept


def test_a_mix_without_a_length_goes_on_where_it_was():
    mix = Mix([Numbers(0, 40), Numbers(1, 25)], [1, 1])
    changed = mix.then(len(mix) + 10, [1, 3])
    rows = np.array(values(itertools.islice(endless(bk.Loader(changed, 10)), 40))[len(mix) :])
    check_cycles(enumerate(rows[rows < APART].tolist()), 40, {})
    check_cycles(enumerate(rows[rows >= APART].tolist()), 25, {})
    assert changed.used(len(mix)) == {0: 1, 1: pytest.approx(1.6)}


def test_edited_weights_are_refused_with_the_call_that_makes_the_change():
    state = after(bk.Loader(two(length=1000), 10), 107)
    edited = Mix({"web": Numbers(0, 300), "code": Numbers(1, 100)}, [1, 1], length=1000)
    with pytest.raises(bk.StateError) as error:
        bk.Loader(edited, 10).load_state_dict(state)
    (call,) = re.findall(r"mix = (mix\.then\(.*\))\n", str(error.value))
    assert call == "mix.then(1070, {'web': 1, 'code': 1})"
    loader = bk.Loader(eval(call, {"mix": two(length=1000)}), 10)
    loader.load_state_dict(state)
    assert sum(value >= APART for value in values(loader)) == 465


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle_window": 8}])
def test_the_call_is_shown_also_where_edited_weights_change_the_length(options):
    def make(mix):
        return bk.Loader(mix, 10, **options)

    def mix(weights):
        return Mix([Numbers(0, 300), Numbers(1, 100)], weights)

    state = after(make(mix([1, 1])), 115)
    with pytest.raises(bk.StateError, match="rows=600") as error:
        make(mix([3, 1])).load_state_dict(state)
    (row,) = map(int, re.findall(r"mix\.then\((\d+), \[3, 1\]\)", str(error.value)))
    assert row == (1200 if options else 1150)
    make(mix([1, 1]).then(row, [3, 1])).load_state_dict(state)


def test_the_call_is_shown_where_an_added_source_changes_the_pieces():
    state = after(bk.Loader(two(length=100), 10, shuffle=bk.ByFile()), 3)
    three = Mix([Numbers(0, 300), Numbers(1, 100), Numbers(2, 50)], [3, 1, 1], length=100)
    with pytest.raises(bk.StateError, match=r"then\(30, "):
        bk.Loader(three, 10, shuffle=bk.ByFile()).load_state_dict(state)


def test_the_call_that_is_shown_for_a_released_run_by_file_works():
    def make(weights, *change):
        mix = Mix([Numbers(0, 300), Numbers(1, 100)], weights, length=100)
        return bk.Loader(mix.then(*change) if change else mix, 10, shuffle=bk.ByFile(2, 2))

    released = bk.Loader(two(length=100, shuffle=False), 10, shuffle=bk.ByFile(2, 2))
    state = {**after(released, 3), "version": 2}
    with pytest.raises(bk.StateError, match=r"then\(100, "):
        make([1, 1]).load_state_dict(state)
    make([3, 1], 100, [1, 1]).load_state_dict(state)


def test_a_state_loads_only_into_a_mix_that_agrees_up_to_its_position():
    mix = two(length=1000)
    state = after(bk.Loader(mix.then(20, [1, 1]).then(900, [1, 9]), 10), 5)
    for same in mix.then(20, [2, 2]), mix.then(20, [1, 1]).then(50, [1, 0]):
        bk.Loader(same, 10).load_state_dict(state)
    changed = mix.then(20, [1, 1])
    others = mix, mix.then(21, [1, 1]), mix.then(20, [1, 2]), changed.then(49, [1, 0])
    for other in *others, mix.then(20, [1, 1], exclude={"web": [3]}):
        with pytest.raises(bk.StateError, match=r"then\(50, "):
            bk.Loader(other, 10).load_state_dict(state)


def test_a_loader_that_permutes_an_epoch_allows_a_change_only_between_epochs():
    mix = two(length=100)
    with pytest.raises(ValueError, match=r"then\(200, "):
        bk.Loader(mix.then(150, [1, 1]), 10, shuffle=True)
    state = after(bk.Loader(mix, 10, shuffle=True), 12)
    with pytest.raises(bk.StateError, match=r"then\(200, "):
        bk.Loader(mix.then(100, [1, 1]), 10, shuffle=True).load_state_dict(state)
    loader = bk.Loader(mix.then(200, [0, 1]), 10, shuffle=True)
    loader.load_state_dict(state)
    assert min(values(loader)) < APART <= min(values(loader))


def test_a_filtered_run_can_be_changed_where_its_error_says():
    def make(mix):
        return bk.Loader(mix, 10, transform=bk.transforms.Filter(lambda row: row["v"] % 3))

    mix = two(length=400)
    state = after(make(mix), 7)
    with pytest.raises(bk.StateError) as error:
        make(mix.then(70, [1, 1])).load_state_dict(state)
    row = int(re.search(r"then\((\d+),", str(error.value))[1])
    loader = make(mix.then(row, [1, 0]))
    loader.load_state_dict(state)
    assert values(loader) == values(make(mix.then(row, [1, 0])))[70:]


@pytest.mark.parametrize("kind", ["mix", "mix-with-length", "mix-shuffled", "by-file-mix"])
def test_a_released_state_is_a_first_phase_that_can_be_changed(kind):
    stored = json.loads((samples.STORED / samples.first_state_file(kind)).read_text())
    mix, options = samples.LOADERS[kind]()
    options = {"batch_size": 3, "seed": 7, "transform": samples.drawn, **options}
    changed = mix.then(2 * len(mix), [1, 0])

    def make():
        return bk.Loader(changed, **options)

    loader = make()
    loader.load_state_dict(stored["state"])
    got = samples.two_passes(loader)
    first = [entry for entry in stored["then"] if entry[-2] == 1]
    assert got[: len(first)] == first
    assert not changed.locate(range(len(mix)), 2)[0].any()
    later = make()
    later.load_state_dict(after(loader, 1))
    loader.load_state_dict(loader.state_dict())
    assert samples.two_passes(later) == samples.two_passes(loader)


def uneven(**options):
    return Mix([Numbers(0, 9), Numbers(1, 5)], [3, 2], length=11, **options)


# What the first release read from uneven(), and from uneven(shuffle=True).
IN_TURN = [0, APART, 1, 2, APART + 1, 3, APART + 2, 4, 5, APART + 3, 6]
SHUFFLED = [4, APART + 2, APART + 3, 5, 8, 7, APART + 4, 3, APART + 1, 1, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_released_state_keeps_the_order_of_a_mix_in_a_users_dataset_or_is_refused(workers):
    def make(**options):
        return bk.Loader(Around(uneven(**options)), 1, num_workers=workers)

    state = {**after(make(), 2), "version": 2, "source": "Around"}
    with pytest.raises(bk.StateError, match="Pass shuffle=False"):
        make().load_state_dict(state)
    for shuffle, rows in (False, IN_TURN), (True, SHUFFLED):
        loader, later = make(shuffle=shuffle), make(shuffle=shuffle)
        fresh = after(later, 1), values(later)
        loader.load_state_dict(state)
        later.load_state_dict(after(loader, 1))
        assert values(later) == rows[3:]
        later.load_state_dict(fresh[0])
        assert values(later) == fresh[1][1:]


def test_a_released_state_is_refused_for_cached_rows_of_a_hidden_mix_that_shuffles():
    def make(**options):
        return bk.Loader(bk.sources.Cached(Around(two(**options))), 1)

    state = after(make(shuffle=False), 2)
    state |= {"version": 2, "source": state["source"][0]}
    make(shuffle=False).load_state_dict(state)
    with pytest.raises(bk.StateError, match="shuffle=False"):
        make().load_state_dict(state)


def test_a_cached_mix_has_the_rows_of_the_release_and_locates_them():
    for options, rows in ({}, IN_TURN), ({"shuffle": True}, SHUFFLED):
        cached = bk.sources.Cached(mix := uneven(**options))
        parts, own = mix.locate(cached.locate(range(11)))
        assert [row["v"] for row in cached] == rows == (parts * APART + own).tolist()


@pytest.mark.parametrize("shuffle", [False, bk.ByFile(2, 2)])
def test_a_released_run_in_turn_goes_on_shuffled_with_the_rows_that_it_has_not_had(shuffle):
    state = after(bk.Loader(two(length=100, shuffle=False), 10, shuffle=shuffle), 10)
    loader = bk.Loader(two(length=100).then(100, exclude={"web": [3, 200]}), 1, shuffle=shuffle)
    loader.load_state_dict(state)
    web = [v for v in values(itertools.islice(endless(loader), 400)) if v < APART]
    rest = [row for row in range(75, 300) if row != 200]
    assert sorted(web[:224]) == rest != web[:224]


@pytest.mark.parametrize("options", [{}, {"shuffle": bk.ByFile(2, 2)}, {"num_workers": 2}])
def test_a_mix_inside_a_mix_gives_every_row_once_and_can_be_changed(options):
    inner = Mix([Numbers(0, 200), Numbers(1, 200)], [1, 1], length=60)
    outer = Mix({"in": inner, "out": Numbers(2, 400)}, [1, 1], length=80)
    with bk.Loader(outer, 16, **options) as loader:
        batches = list(itertools.islice(endless(loader), 50))
    assert len(set(values(batches))) == 800
    for batch in batches:
        parts, rows = outer.locate(batch.indices, batch.epoch)
        numbers, own = inner.locate(rows[parts == 0])
        assert (numbers * APART + own == batch["v"][parts == 0]).all()
    state = after(bk.Loader(outer, 16), 3)
    used = round(outer.used(48)["in"] * 60)

    def changed(row):
        return Mix([inner.then(row, [0, 1]), Numbers(2, 400)], [1, 1], length=80)

    with pytest.raises(bk.StateError):
        bk.Loader(changed(used - 1), 16).load_state_dict(state)
    loader = bk.Loader(changed(used), 16)
    loader.load_state_dict(state)
    assert min(values(loader)) >= APART


def test_loaders_that_share_a_mix_each_keep_their_seed_and_epoch():
    def make(mix, seed):
        loader = bk.Loader(mix, 10, seed=seed)
        loader.set_epoch(seed)
        return loader

    mix = two()
    together = list(zip(*zip(make(mix, 1), make(mix, 2))))
    assert list(map(values, together)) == [values(make(two(), seed)) for seed in (1, 2)]
    assert values(make(two(), 1)) != values(bk.Loader(two(), 10, seed=1))
    assert values(bk.Loader(two(seed=3), 10, seed=1)) == values(bk.Loader(two(), 10, seed=3))


class Slow(Around):
    def __getitem__(self, row):
        time.sleep(1e-4)
        return self.mix[row]


@pytest.mark.parametrize("workers", [0, 3])
def test_loaders_that_share_a_mix_keep_their_rows_on_threads(workers):
    def run(one, other):
        first = bk.Loader(one, 10, seed=1, num_workers=3, pool=bk.Threads())
        second = bk.Loader(
            other, 10, seed=2, num_workers=workers, pool=bk.Threads() if workers else None
        )
        return [(values(pair), first.state_dict()) for _ in range(2) for pair in zip(first, second)]

    def mix():
        return Mix([Slow(Numbers(0, 150)), Slow(Numbers(1, 50))], [3, 1])

    assert run(shared := mix(), shared) == run(mix(), mix())


def test_rows_that_are_named_by_their_numbers_stay_the_same_rows():
    mix = Mix([[[1], [2], [3], [4]], [[5], [6]]], [2, 1])
    seen = [mix[row][0] for row in (1, 4)]
    for source, sampler in (Subset(Concat([mix]), [1, 4]), None), (mix, [1, 4]):
        loader = bk.Loader(source, 2, sampler=sampler, seed=5)
        for batch in itertools.islice(endless(loader), 4):
            assert np.ravel(batch).tolist() == seen
        parts, rows = mix.locate([1, 4], 3)
        assert (parts * 4 + rows + 1).tolist() == seen
    assert Tokens(mix, 6)[0]["input_ids"].tolist() == [1, 5, 2, 3, 6, 4]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_split_by_torch_keeps_its_rows_beside_a_loader_of_the_whole_mix(workers):
    data = pytest.importorskip("torch.utils.data")
    mix = two()
    held_out = bk.Loader(data.Subset(data.ConcatDataset([mix]), range(20)), 5, num_workers=workers)
    rows, whole = values(held_out), bk.Loader(mix, 100, seed=3)
    got = [(values([batch]), values(held_out)) for batch in itertools.islice(endless(whole), 6)]
    assert all(own == rows for _, own in got)
    alone = values(itertools.islice(endless(bk.Loader(two(), 100, seed=3)), 6))
    assert [value for batch, _ in got for value in batch] == alone


def test_an_index_that_stands_for_several_rows_of_a_long_epoch_needs_its_step():
    mix = two(length=25)
    batches = list(bk.Loader(mix, 10, batches_per_epoch=8))
    with pytest.raises(bk.SourceError, match=r"step=batch\.step"):
        mix.locate(batches[0].indices, 0)
    assert len(set(values(batches))) == 80
    parts, rows = mix.locate(batches[-1].indices)
    assert (parts * APART + rows).tolist() == values(batches[-1:])


@pytest.mark.parametrize("pool", [bk.Threads(), bk.Processes()])
def test_workers_read_a_changed_run_through_the_ends_of_its_epochs(pool):
    def run(**options):
        mix = two(length=25).then(63, [1, 4], exclude={"code": range(30)})
        with bk.Loader(mix, 10, batches_per_epoch=7, seed=3, **options) as loader:
            return values(itertools.islice(endless(loader), 60))

    assert run(num_workers=2, pool=pool) == run()


def test_many_sources_each_get_their_share_of_any_stretch_of_a_huge_run():
    weights = np.random.default_rng(0).random(300) ** 3
    mix = Mix([range(10**9)] * 300, weights, length=10**11)
    used = np.array(list(mix.used(3 * 10**11 + 12345).values())) * 10**9
    assert abs(used - weights / weights.sum() * (3 * 10**11 + 12345)).max() < 3
    parts, rows = mix.locate([10**10], 2)
    assert 10**10 in mix.find(parts.item(), rows, 2)


@pytest.mark.parametrize("scatters, chain", [(True, True), (True, False), (False, False)])
def test_the_kernel_deals_as_numpy_does_and_the_places_are_found_again(scatters, chain):
    rng = np.random.default_rng(0)
    for most in 3, 1000, 2**47:
        counts = [1, *rng.integers(0, most, 6).tolist()]
        pattern = _turns.Pattern(_turns.Tree(counts, scatters=scatters, chain=chain), most)
        lengths, keys = rng.integers(2, most, 7), rng.integers(0, 2**64, (2, 7), np.uint64)
        at = _turns.Cursors(lengths, lengths, lengths // 2, lengths % 2, lengths // 3, *keys)
        for places in np.arange(200), rng.integers(0, 2**61, 200):
            dealt = _turns.dealer(pattern, at)(places, 5)
            assert np.array_equal(dealt, _turns.deal_with_numpy(pattern, at, places, 5))
            for source in range(7):
                own = dealt[0] == source
                assert (pattern.places(source, dealt[1][own]) == places[own] + 5).all()


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda mix: mix.then(5, {"web": 1}), "no weight for source 'code'"),
        (lambda mix: mix.then(5, {"web": 1, "code": 1, "wbe": 1}), "no source 'wbe'"),
        (lambda mix: mix.then(5, add={"new": [1]}), "needs a weight"),
        (lambda mix: mix.then(5, [1, 1, 1], add={"web": [1]}), "already"),
        (lambda mix: mix.then(5).then(4), "order of their rows"),
        (lambda mix: mix.then(5, exclude={"code": range(100)}), "no row left"),
        (lambda mix: mix.then(5, exclude={"code": [100]}), "100"),
        (lambda mix: Mix([mix], [1]).then(5, exclude={0: [1]}), "by its own then"),
    ],
)
def test_a_change_that_means_nothing_is_refused(change, words):
    with pytest.raises((ValueError, bk.SourceError), match=words):
        change(two())


@pytest.mark.parametrize("options", [{}, {"shift": True}, {"eos": 3, "positions": "at"}])
def test_a_batch_from_many_token_files_has_the_rows_of_each_and_notices_a_change(tmp_path, options):
    rng, parts = np.random.default_rng(0), []
    for number, dtype in enumerate(["u2", "i4", "u1"]):
        (folder := tmp_path / str(number)).mkdir()
        for name in range(number + 1):
            np.save(folder / f"{name}.npy", rng.integers(9, size=41 + name).astype(dtype))
        parts.append(Tokens(folder, 8, **options))
    mix = Mix(parts, [1, 2, 3], length=60)
    for batch in bk.Loader(mix, 7):
        rows = [parts[part][row] for part, row in zip(*mix.locate(batch.indices))]
        for name in rows[0]:
            assert batch[name].tolist() == [row[name].tolist() for row in rows]
    batches = iter(bk.Loader(mix, 30))
    next(batches)
    (tmp_path / "0/0.npy").write_bytes(b"")
    with pytest.raises(bk.SourceError, match="changed"):
        next(batches)
