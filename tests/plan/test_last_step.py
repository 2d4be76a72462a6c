import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchkit as bk
from batchkit._loader._handle import Handle
from tests.support import Rows, indices


class Backwards:
    """It has no length, so its end comes unannounced."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return reversed(range(self.length))


def draw(sample):
    return {**sample, "draw": bk.rng().integers(2**30)}


def seen(batch):
    return list(zip(batch.indices[batch.valid].tolist(), batch["draw"][batch.valid].tolist()))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for part in range(5):
        rows = range(8 * part, 8 * part + 8)
        (folder / f"{part}.jsonl").write_text("".join(f'{{"i": {i}}}\n' for i in rows))
    return bk.sources.JsonLines(folder)


@pytest.mark.parametrize("order", ["shuffle", "sampler", "ByFile", "ByLength"])
@given(length=st.integers(1, 40), size=st.integers(1, 4), world=st.integers(2, 5), data=st.data())
def test_filler_comes_only_where_it_cannot_be_avoided(files, order, length, size, world, data):
    def loader(rank, world):
        options = {
            "shuffle": {"batch_size": size, "shuffle": True},
            "sampler": {"batch_size": size, "sampler": Backwards(length)},
            "ByFile": {"batch_size": size, "shuffle": bk.ByFile(2, lanes=2)},
            "ByLength": {"batch_sampler": bk.ByLength(range(length), batch_size=size)},
        }[order]
        source = bk.sources.Subset(files, range(length))
        return bk.Loader(source, shard=bk.Shard(rank, world), transform=draw, **options)

    passes, answers, states = [], [], []
    for rank in range(world):
        own = loader(rank, world)
        steps = [(seen(b), Handle(own).real_rows(0, b.step), own.state_dict()) for b in own]
        for kept, part in zip((passes, answers, states), zip(*steps)):
            kept.append(list(part))
        assert order == "sampler" or len(own) == len(steps)
    alone = sorted(itertools.chain(*map(seen, loader(0, 1))))
    assert sorted(row for batches in passes for batch in batches for row in batch) == alone
    real = [list(map(len, step)) for step in zip(*passes, strict=True)]
    assert answers == [real] * world
    assert max(map(max, real)) <= size
    if length >= world * len(real) + (size if order == "ByLength" else 0):
        assert min(map(min, real)) > 0
    rank, step = data.draw(st.integers(0, world - 1)), data.draw(st.integers(0, len(real) - 1))
    for each in (step, len(real) - 1):
        assert seen(loader(rank, world).replay(0, each)) == passes[rank][each]
    with pytest.raises(bk.StateError, match="no batch at step"):
        loader(rank, world).replay(0, len(real))

    def rest(rank, world):
        resumed = loader(rank, world)
        resumed.load_state_dict(states[0][step])
        resumed.set_epoch(0)
        return list(map(seen, resumed))

    assert rest(rank, world) == passes[rank][step + 1 :]
    others = data.draw(st.integers(1, 5))
    parts = [batches[: step + 1] for batches in passes] + [rest(r, others) for r in range(others)]
    assert sorted(row for batches in parts for batch in batches for row in batch) == alone


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"drop_last": True}, [[1, 3]]),
        ({"pad_last": True}, [[1, 3], [4, 4]]),
        ({"batches_per_epoch": 2}, [[1, 3], [0, 2]]),
    ],
)
def test_a_step_that_is_to_be_full_lends_nothing(options, rows):
    assert indices(bk.Loader(Rows(5), 2, shard=bk.Shard(1, 2), **options)) == rows


def test_a_full_step_arrives_before_the_samplers_error():
    def failing():
        yield from range(4)
        raise OSError("gone")

    batches = iter(bk.Loader(Rows(9), 2, sampler=failing(), shard=bk.Shard(1, 2)))
    assert next(batches).indices.tolist() == [1, 3]
    with pytest.raises(bk.BatchkitError, match="gone"):
        next(batches)
