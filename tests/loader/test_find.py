import collections
import json
import random

import numpy as np
import pytest

import batchkit as bk
from batchkit._random._permutation import Permutation
from batchkit.sources import JsonLines, Mix, Subset
from tests.plan.pieces import InPieces

KINDS = ["in turn", "shuffled", "pieces", "local files", "ByLength", "ByLength in pieces"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for part in range(5):
        (folder / f"{part}.jsonl").write_text((json.dumps({"row": part}) + "\n") * (5 + part))
    return JsonLines(folder)


def random_run(draw, kind, files):
    """A function from a batch size and a world size to the loaders of all ranks."""
    source = InPieces([draw.randint(1, 14) for _ in range(draw.randint(4, 7))] + [12])
    options = {"seed": draw.randrange(9), "batches_per_epoch": draw.choice([None, None, 2, 7])}
    options |= draw.choice([{}, {}, {"drop_last": True}, {"pad_last": "ByLength" not in kind}])
    options["shuffle"] = kind == "shuffled"
    if "pieces" in kind or "files" in kind:
        options["shuffle"] = bk.ByFile(draw.randint(1, 4), lanes=draw.randint(1, 4))
    if kind == "local files":
        source = draw.choice([files, Subset(files, draw.sample(range(len(files)), 25))])
    lengths, even = [draw.randint(1, 9) for _ in range(len(source))], draw.random() < 0.8
    limit = draw.choice([{"max_tokens": 20}, {"batch_size": 3}])
    together = draw.randint(1, 2)

    def make(size, shard):
        if "ByLength" not in kind:
            return bk.Loader(source, size, shard=shard, **options)
        sampler = bk.ByLength(lengths, together=together, **limit)
        return bk.Loader(source, batch_sampler=sampler, shard=shard, **options)

    return lambda size, world: [make(size, bk.Shard(r, world, even)) for r in range(world)]


def deliveries(loaders, epoch):
    seen = collections.defaultdict(list)
    for rank, loader in enumerate(loaders):
        loader.set_epoch(epoch)
        for batch in loader:
            for row in batch.indices[batch.valid].tolist():
                seen[row].append((batch.step, rank))
    return seen


def pairs(found):
    return list(zip(*(part.tolist() for part in found)))


def check(loaders, asked, epoch):
    rows, seen = range(len(asked.dataset)), deliveries(loaders, epoch)
    once = [row for row in reversed(rows) if len(seen[row]) < 2]
    assert pairs(asked.find(once, epoch)) == [(*seen[row], (-1, -1))[0] for row in once]
    for row in sorted(set(rows) - set(once))[:2]:
        assert sorted(pairs(asked.find([row], epoch))) == sorted(seen[row])


@pytest.mark.parametrize("kind", KINDS)
def test_find_gives_the_steps_and_ranks_that_deliver_the_rows(kind, files):
    for seed in range(25):
        draw = random.Random(seed)
        make, shape = random_run(draw, kind, files), (draw.randint(1, 4), draw.randint(1, 4))
        check(make(*shape), draw.choice(make(*shape)), draw.randrange(3))


@pytest.mark.parametrize("kind", KINDS)
def test_find_counts_on_from_a_resume_with_other_sizes(kind, files):
    for seed in range(12):
        draw = random.Random(seed)
        make = random_run(draw, kind, files)
        first = make(2, 2)[0]
        first.skip(draw.randint(1, 12))
        state, shape = first.state_dict(), (draw.randint(1, 4), draw.choice([1, 3]))
        *loaders, asked = *make(*shape), make(*shape)[0]
        for loader in (*loaders, asked):
            loader.load_state_dict(state)
        check(loaders, asked, state["epoch"])
        check(loaders, asked, state["epoch"] + 1)
        if state["epoch"]:
            with pytest.raises(bk.StateError, match="before the batch size or world size changed"):
                asked.find([0], 0)


def test_find_over_a_mix_leads_to_the_batches_that_hold_the_rows_of_a_source():
    for seed in range(40):
        draw = random.Random(seed)
        shuffles = draw.random() < 0.5
        sources = {"a": InPieces([40] * 4), "b": InPieces([7, 9], first=1000)}
        mix = Mix(sources, {"a": 2, "b": 1}, length=90, shuffle=shuffles)
        mix = mix.then(180, {"a": 1, "b": 1})
        options = {"shuffle": draw.choice([False, True, bk.ByFile(2, 2)]), "seed": seed}
        if options["shuffle"] is not True and draw.random() < 0.4:
            options["batches_per_epoch"] = 7
        size, world, epoch = draw.randint(1, 4), draw.randint(1, 3), draw.randrange(4)
        loaders = [bk.Loader(mix, size, shard=bk.Shard(r, world), **options) for r in range(world)]
        wanted = []
        for rank, loader in enumerate(loaders):
            loader.set_epoch(epoch)
            for batch in loader:
                rows = batch["row"][batch.valid]
                wanted += [(batch.step, rank)] * np.isin(rows, [1002, 1011]).sum()
        in_turn = not shuffles and epoch * 7 * size * world < 180
        if "batches_per_epoch" in options and options["shuffle"] and in_turn:
            with pytest.raises(bk.SourceError, match="in an order of its own"):
                mix.find("b", [2, 11], epoch)
            continue
        found = loader.find(mix.find("b", [2, 11], epoch), epoch)
        assert sorted(pairs(found)) == sorted(wanted), seed


def test_find_names_only_the_ranks_of_its_machine_where_the_others_deal_by_their_own_size():
    source, machines = InPieces([10] * 12), [range(3)] * 3 + [range(3, 5)] * 2
    shards = [bk.Shard(rank, 5, machine=machine) for rank, machine in enumerate(machines)]
    loaders = [bk.Loader(source, 4, shuffle=bk.ByFile(4, 4), shard=shard) for shard in shards]
    seen = deliveries(loaders, 0)
    wanted = [(step, rank if rank < 3 else -1) for row in range(120) for step, rank in seen[row]]
    assert pairs(loaders[0].find(range(120), 0)) == wanted


@pytest.mark.parametrize("length", [1, 4096, 4097, 10**6, 10**11, 2**61])
def test_a_permutation_runs_backwards(length):
    permutation = Permutation(length, 3)
    positions = np.random.default_rng(0).integers(length, size=5000)
    assert (permutation(permutation(positions), backwards=True) == positions).all()


def test_find_leads_to_a_replay_among_very_many_rows():
    def make(rank):
        return bk.Loader(range(10**11), 8, shuffle=True, shard=bk.Shard(rank, 512))

    rows = [0, 12_345_678_901, 10**11 - 1]
    for row, (step, rank) in zip(rows, pairs(make(0).find(rows, 7))):
        assert row in make(rank).replay(7, step)


def test_find_does_not_disturb_a_pass():
    loader = bk.Loader({"row": np.arange(9)}, 2, shuffle=True)
    for batch in loader:
        loader.find(batch.indices, 4)
        assert pairs(loader.find(batch.indices, 0)) == [(batch.step, 0)] * len(batch.indices)
    assert batch.step == 4


def test_find_says_what_to_do_where_it_has_no_one_answer():
    with pytest.raises(ValueError, match=r"(?s)index 0 3 times.*one index at a time"):
        bk.Loader(range(2), batches_per_epoch=6).find([0, 1], 0)
    with pytest.raises(bk.SourceError, match="row 9 is among indices"):
        bk.Loader(range(9)).find([9], 0)
    with pytest.raises(TypeError, match=r"(?s)cannot find.*sampler"):
        bk.Loader(range(9), sampler=[1, 2]).find([1], 0)
