"""ByFile on Parquet that a real server holds, read by ranks whose caches are too small for it."""

import contextlib
import json
import os
import signal
import subprocess
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.servers import Server, size_of
from tests.support import eventually, python_command, python_env

pytestmark = pytest.mark.cluster

FILES, GROUPS, GROUP_ROWS = 8, 32, 128
ROWS = FILES * GROUPS * GROUP_ROWS
BATCH_SIZE = 128

# It answers each line of input with one step, so that the test can keep ranks in step, as the
# exchange of gradients does.
RANK = """
    import json, sys
    import batchkit as bk

    url, where, shard, size, state, by_length = json.loads(input())
    source = bk.sources.Arrow(url, **where)
    first = shard[0] // 2 * 2
    shard = bk.Shard(*shard, machine=range(first, min(first + 2, shard[1])))
    options = {"shard": shard, "num_workers": 1, "backend": "numpy"}
    if by_length:
        lengths = [row * row % 997 for row in range(len(source))]
        size, options["batch_sampler"] = 1, bk.ByLength(lengths, batch_size=size, together=4)
    with bk.Loader(source, size, shuffle=bk.ByFile(), **options) as loader:
        if state:
            loader.load_state_dict(state)
        batches = (batch for _ in range(2) for batch in loader)
        for _ in sys.stdin:
            batch = next(batches)
            assert (batch["values"][:, 0] == batch["id"]).all()
            print(json.dumps([batch["id"][batch.valid].tolist(), loader.state_dict()]), flush=True)
"""


def write_files(folder):
    folder.mkdir()
    values = np.random.default_rng(0).integers(2**62, size=(ROWS, 64))
    values[:, 0] = range(ROWS)
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), 64)
    table, each = pa.table({"id": range(ROWS), "values": lists}), ROWS // FILES
    for number in range(FILES):
        rows = table.slice(number * each, each)
        pq.write_table(rows, folder / f"{number}.parquet", GROUP_ROWS, use_dictionary=False)


@contextlib.contextmanager
def job(server, caches, limit, world_size, state=None, by_length=False):
    """Ranks in processes, two to a cache. At the end SIGKILL stops them and their workers."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(world_size):
            process = subprocess.Popen(
                python_command(RANK),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=python_env(LOCAL_WORLD_SIZE="2"),
                start_new_session=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            url, where = server.url("{0..7}.parquet"), server.where(caches[rank // 2], limit)
            settings = [rank, world_size], BATCH_SIZE, state, by_length
            tell([process], json.dumps([url, where, *settings]))
        yield ranks


def tell(ranks, line=""):
    for rank in ranks:
        print(line, file=rank.stdin, flush=True)


def steps(ranks, count):
    """The rows of that many steps, and the state after them, which all ranks agree on."""
    seen = []
    for _ in range(count):
        tell(ranks)
        shares, states = zip(*(json.loads(rank.stdout.readline()) for rank in ranks))
        assert states == states[:1] * len(ranks)
        seen += [row for share in shares for row in share]
    return seen, states[0]


@contextlib.contextmanager
def watched(caches):
    """The sizes that the caches are seen to have."""
    sizes, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.01):
            sizes.extend(map(size_of, caches))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        is_over.set()
        thread.join()


def test_two_machines_download_an_epoch_once_and_three_ranks_go_on_after_a_kill(tmp_path):
    write_files(served := tmp_path / "served")
    total, caches = size_of(served), [tmp_path / "first", tmp_path / "second"]
    limit = total // 4

    with Server(served) as server, watched(caches) as sizes:
        with job(server, caches, limit, 4) as ranks:
            first, _ = steps(ranks, ROWS // (4 * BATCH_SIZE))
            assert sorted(first) == list(range(ROWS))
            assert total * 0.95 < server.counts()["bytes"] <= total * 1.1

            second, state = steps(ranks, 25)
            assert second != first[: len(second)]
            # The ranks go on beyond that checkpoint, until downloads hang with half a body.
            server.fail("stall")
            tell(ranks, "\n" * 30)
            assert eventually(lambda: server.counts()["faults"] >= 4)
        assert any(map(os.path.getsize, tmp_path.glob("*/pieces/*.part")))

        server.reset()
        with job(server, caches, limit, 3, state) as ranks:
            rest, state = steps(ranks, -((len(second) - ROWS) // (3 * BATCH_SIZE)))
        assert sorted(second + rest) == list(range(ROWS))
        assert (state["epoch"], state["position"]) == (1, ROWS)
        assert server.counts()["bytes"] < total  # What came before the checkpoint was left alone.
    assert limit * 0.75 < max(sizes) <= limit


def test_two_machines_that_group_rows_by_length_download_an_epoch_once(tmp_path):
    write_files(served := tmp_path / "served")
    total, caches = size_of(served), [tmp_path / "first", tmp_path / "second"]
    with Server(served) as server, job(server, caches, total // 4, 4, by_length=True) as ranks:
        seen, _ = steps(ranks, ROWS // (4 * BATCH_SIZE))
        assert sorted(seen) == list(range(ROWS))
        assert total * 0.95 < server.counts()["bytes"] <= total * 1.1
