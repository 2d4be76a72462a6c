"""The table of what each kind of source can do, in docs/concepts.md, is true in every cell."""

import os

import pytest

import batchkit as bk
from tests.support import ROOT, Rows

ROWS = 512
reads = []


def read(row):
    reads.append(row)
    return {"row": row, "pid": os.getpid()}


def streams(count):
    size = ROWS // count
    return [lambda at=at: map(read, range(at, at + size)) for at in range(0, ROWS, size)]


class Stream:
    def __iter__(self):
        return map(read, range(ROWS))


# By the start of each line of the table.
KINDS = {
    "**Rows by number**": lambda: {"dataset": Rows(ROWS, read)},
    "**Rows by number, regrouped**": lambda: {
        "dataset": Rows(ROWS, read),
        "transform": bk.transforms.Filter(lambda sample: True),
    },
    "**A stream**": lambda: {"dataset": Stream()},
    "**[`Interleave`]": lambda: {"dataset": bk.sources.Interleave(streams(8))},
    "**[`Streams`]": lambda: {"dataset": bk.sources.Streams(streams(32), lanes=4)},
}


def table():
    text = (ROOT / "docs/concepts.md").read_text().partition("| source |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in text.splitlines()[2:]]


def rows(batches):
    return [row for batch in batches for row in batch["row"].tolist()]


def stopped(loader, steps):
    """The rows of some steps, the state after them, and the rows that are left."""
    batches = iter(loader)
    return rows(next(batches) for _ in range(steps)), loader.state_dict(), rows(batches)


def shuffling(make):
    try:
        first = rows(make(shuffle=True))[:64]
    except ValueError:
        plain, mixed = rows(make())[:64], rows(make(shuffle_window=16))[:64]
        assert plain != mixed
        return "`shuffle_window` mixes neighbours"
    assert max(first) - min(first) > ROWS / 2
    return "`shuffle=True` mixes all rows"


def reader(make):
    with make(num_workers=1) as loader:
        pids = {pid for batch in loader for pid in batch["pid"]}
    return "your process" if os.getpid() in pids else "workers"


def read_by_a_rank(make):
    loader = make(shard=bk.Shard(0, 2, even=False))
    reads.clear()
    assert len(rows(loader)) == ROWS / 2
    return {ROWS: "all rows", ROWS / 2: "its own rows"}[len(set(reads))]


def read_again(make):
    seen, state, rest = stopped(make(), 90)
    resumed = make()
    resumed.load_state_dict(state)
    reads.clear()
    assert rows(resumed) == rest
    again = len(set(reads) & set(seen))
    if again in (0, len(seen)):
        return "all earlier rows" if again else "nothing"
    return "the current span" if again <= 32 else "the earlier rows of the open streams"


def another_world_size(make):
    runs = [stopped(make(shard=bk.Shard(rank, 2, even=False)), 10) for rank in range(2)]
    states = [state for _, state, _ in runs]
    for state, answer in (states[1], "yes, from any rank's state"), (states, "yes, from all"):
        loaders = [make(shard=bk.Shard(rank, 4, even=False)) for rank in range(4)]
        try:
            for loader in loaders:
                loader.load_state_dict(state)
        except bk.StateError:
            continue
        found = runs[0][0] + runs[1][0] + [row for loader in loaders for row in rows(loader)]
        assert sorted(found) == list(range(ROWS))
        return answer
    return "no"


@pytest.mark.parametrize("line", table(), ids=lambda line: line[0])
def test_a_kind_of_source_does_what_the_table_says(line):
    (kind,) = (kind for start, kind in KINDS.items() if line[0].startswith(start))

    def make(**options):
        return bk.Loader(**kind(), batch_size=4, **options)

    checks = [shuffling, reader, read_by_a_rank, read_again, another_world_size]
    for check, cell in zip(checks, line[1:], strict=True):
        assert check(make) in cell
