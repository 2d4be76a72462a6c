"""Each rank of ByFile gets rows of as many lanes as it can without more downloads."""

import itertools
import random

import numpy as np
import pytest

import batchkit as bk
from batchkit.sources import Concat, Folder, JsonLines, Mix
from batchkit.transforms import Filter
from tests.plan.pieces import InPieces
from tests.support import everything

ROWS = 6400
TEXT = "".join(f'{{"row": {row}}}\n' for row in range(ROWS))
KEPT = {"transform": Filter(lambda sample: True)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    (folder / "a.jsonl").write_text(TEXT)
    return folder


@pytest.fixture
def remote(tmp_path):
    import fsspec

    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a.jsonl", TEXT.encode())
    yield JsonLines(f"memory:/{tmp_path}/a.jsonl", cache_dir=tmp_path)
    memory.rm(str(tmp_path), recursive=True)


def loader(source, size, shard, by=None, **options):
    return bk.Loader(source, size, shuffle=by or bk.ByFile(), shard=shard, **options)


def rows(batches):
    return [row for batch in batches for row in batch.indices[batch.valid].tolist()]


def shards(*machines, even=True):
    edges = list(itertools.accumulate(machines, initial=0))
    tables = map(range, edges, edges[1:])
    return [bk.Shard(rank, edges[-1], even, machine=own) for own in tables for rank in own]


@pytest.mark.parametrize("size, options", [(1, {}), (3, {}), (16, {}), (16, KEPT)])
def test_every_rank_sees_all_labels_of_a_sorted_local_file(folder, size, options):
    source = Concat([JsonLines(folder), [{"row": 0}]])
    seen = [rows(loader(source, size, bk.Shard(r, 8, False), **options)) for r in range(8)]
    assert sorted(itertools.chain(*seen)) == list(range(ROWS + 1))
    assert min(len({row // 100 for row in own}) for own in seen) >= 64


def test_each_batch_of_a_local_file_has_all_lanes_and_both_sources_of_a_mix(folder):
    source = JsonLines(folder)
    for batch in loader(source, 8, bk.Shard(3, 8)):
        assert sorted(batch.indices // 800) == list(range(8))
    mix = Mix([source, source], [1, 1])
    sources = mix.locate(np.array(rows(loader(mix, 1, bk.Shard(0, 2)))))[0]
    assert 0.45 < sources.mean() < 0.55


@pytest.mark.parametrize("machines", [(8,), (4, 4), (6, 2)])
def test_the_ranks_of_a_machine_share_its_lanes_and_read_no_others(machines):
    source = InPieces([100] * 64)
    for shard in shards(*machines):
        batches = list(loader(source, 16, shard))
        alone = [rows(loader(source, 16, bk.Shard(rank, 8))) for rank in shard.machine]
        assert set(source.piece_of(rows(batches))) == set(source.piece_of(np.hstack(alone)))
        for batch in batches[:5]:
            assert all(set(batch.indices) & set(lane) for lane in alone)


def test_any_machines_deal_the_same_steps_as_one_rank(folder):
    local = JsonLines(folder)
    for draw in map(random.Random, range(40)):
        length, size = draw.randint(2, 150), draw.randint(1, 9)
        source = draw.choice([InPieces([7] * 30), local])
        source = bk.sources.Subset(source, range(length))
        own = shards(*draw.choices([1, 2, 3], k=draw.randint(1, 3)), even=draw.random() < 0.7)
        options = {"by": bk.ByFile(4, draw.randint(1, 8))}
        options["batches_per_epoch"] = draw.choice([None, None, 9])
        ranks = [loader(source, size, shard, **options) for shard in own]
        batches = list(map(list, ranks))
        whole = [rows([batch]) for batch in loader(source, size * len(own), False, **options)]
        steps = [rows(filter(None, step)) for step in itertools.zip_longest(*batches)]
        assert list(map(sorted, steps[:-2])) == list(map(sorted, whole[:-2]))
        assert sorted(itertools.chain(*steps)) == sorted(itertools.chain(*whole))
        for batch in batches[-1][-3:]:
            assert everything(ranks[-1].replay(0, batch.step)) == everything(batch)


@pytest.mark.parametrize(
    "together, local_rank, torchrun, machine",
    [(8, 5, False, range(8)), (4, 1, True, range(4, 8)), (6, 3, True, range(2, 8)),
     (4, 1, False, None), (4, 0, True, None)],
)  # fmt: skip
def test_auto_names_the_machine_only_where_the_launcher_makes_it_certain(
    monkeypatch, together, local_rank, torchrun, machine
):
    source = InPieces([20] * 16)
    wanted = [rows(loader(source, 8, bk.Shard(5, 8, machine=own))) for own in (machine, None)]
    told = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": together}
    for name, value in {**told, **({"TORCHELASTIC_RUN_ID": "a"} if torchrun else {})}.items():
        monkeypatch.setenv(name, str(value))
    assert [rows(loader(source, 8, shard)) for shard in ("auto", bk.Shard(5, 8))] == wanted


@pytest.mark.parametrize("machine", [4, [0, 1], range(2, 4), range(5), range(1, 4, 2), range(0)])
def test_a_machine_is_a_run_of_ranks_that_holds_this_one(machine):
    with pytest.raises(ValueError, match="machine must be a range"):
        bk.Shard(1, 4, machine=machine)


def test_files_of_one_row_are_mixed_on_every_rank_as_they_are_dealt(tmp_path):
    for row in range(32):
        (tmp_path / f"{row}.txt").write_text("a")
    wanted = rows(loader(InPieces([1] * 32), 4, bk.Shard(1, 4)))
    assert rows(loader(Folder(tmp_path), 4, shards(4)[1])) == wanted


@pytest.mark.main_env
def test_a_run_moves_between_a_disk_and_a_bucket(folder, remote):
    local = JsonLines(folder)
    for first, second, options in (local, remote, {}), (remote, local, {}), (remote, local, KEPT):
        seen = []
        for shard in shards(1, 1, even=False):
            before, after = (loader(source, 50, shard, **options) for source in (first, second))
            seen += rows(itertools.islice(before, 3))
            after.load_state_dict(before.state_dict())
            seen += (rest := rows(after))
            assert len({row // 800 for row in rest}) <= 5
        assert sorted(seen) == list(range(ROWS))
    # With a filter, a state lies inside a step, whose rows would be dealt in another way.
    with pytest.raises(bk.StateError, match="mixed between all ranks"):
        loader(remote, 50, shard, **KEPT).load_state_dict(
            loader(local, 50, shard, **KEPT).state_dict()
        )
