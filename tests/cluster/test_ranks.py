"""Shards in real process groups of two ranks."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import batchkit as bk
from tests.support import Rows, indices, python_command, python_env

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_together(commands, folder):
    processes = [subprocess.Popen(command, cwd=folder, env=python_env()) for command in commands]
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()  # torchrun passes this on to its ranks, as it cannot SIGKILL.
            process.wait()


def torchrun(script, folder):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run_together([[sys.executable, "-m", "torch.distributed.run", *options, script]], folder)


def written(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def ranks(isolated, tmp_path_factory):
    """For each case of torch_rank.py, what the two ranks saw."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("torch_rank.py"), folder)
    first, second = written(folder)
    return {case: [first[case], second[case]] for case in first}


def column(rank, key, epoch=0):
    return [step[key] for step in rank["epochs"][epoch]]


def real_rows(steps):
    return [row for step in steps for row, valid in zip(step["rows"], step["valid"]) if valid]


@pytest.mark.parametrize("count", [1, 7, 12, 20])
@pytest.mark.parametrize("epoch", [0, 1])
def test_ranks_get_every_row_once_in_equally_many_steps(ranks, count, epoch):
    first, second = both = ranks[f"{count} rows"]
    assert sorted(real_rows(first["epochs"][epoch] + second["epochs"][epoch])) == [*range(count)]
    for rank in both:
        assert len(rank["epochs"][epoch]) == rank["length"] == -(-count // 6)
        assert sum(column(rank, "real on all ranks", epoch)) == count


def test_each_pass_is_shuffled_anew_without_set_epoch(ranks):
    for rank in ranks["20 rows"]:
        assert column(rank, "rows", 0) != column(rank, "rows", 1)


def test_rank_with_no_row_for_a_step_gets_marked_filler(ranks):
    first, second = (rank["epochs"][0][-1] for rank in ranks["1 rows"])
    assert (first["valid"], first["index_field"]) == ([True], first["rows"])
    assert (second["valid"], second["index_field"]) == ([False], [-1])


def test_loader_made_before_the_process_group_is_sharded_by_it(ranks):
    assert [column(rank, "rows")[0] for rank in ranks["made early"]] == [[0, 2], [1, 3]]


def test_drop_last_drops_the_incomplete_step_on_both_ranks(ranks):
    assert [column(rank, "rows") for rank in ranks["drop_last"]] == [[[0, 2, 4]], [[1, 3, 5]]]


def test_pad_last_fills_the_last_step_on_both_ranks(ranks):
    last = [column(rank, "index_field")[-1] for rank in ranks["pad_last"]]
    assert last == [[6, -1, -1], [-1, -1, -1]]


@pytest.mark.parametrize("case", ["1 rows", "7 rows", "20 rows", "drop_last", "pad_last"])
def test_state_is_the_same_on_both_ranks_after_every_step(ranks, case):
    first, second = ranks[case]
    for epoch in (0, 1):
        assert column(first, "state", epoch) == column(second, "state", epoch)


def test_state_of_two_ranks_resumes_in_one_process(ranks):
    first, second = (rank["epochs"][1] for rank in ranks["20 rows"])
    loader = bk.Loader(Rows(20), 5, shuffle=True)
    loader.load_state_dict(second[1]["state"])
    rest = [row for rows in indices(loader) for row in rows]
    assert sorted(rest) == sorted(real_rows(first[2:] + second[2:]))
    assert len(rest) == 8


def test_stream_with_batches_per_epoch_is_split_and_goes_on_in_the_next_epoch(ranks):
    first, second = ranks["stream"]
    assert column(first, "rows") == [[0, 2], [4, 6], [8, 10]]
    assert column(second, "rows") == [[1, 3], [5, 7], [9, 11]]
    assert column(first, "rows", 1)[0] + column(second, "rows", 1)[0] == [12, 14, 13, 15]
    assert column(first, "real on all ranks", 1) == [4, 4, 4]


def test_stream_without_batches_per_epoch_is_refused(ranks):
    assert all("batches_per_epoch" in message for message in ranks["uncounted"])


def test_loader_without_a_shard_names_both_choices(ranks):
    for message in ranks["no shard"] + ranks["plain sampler"]:
        assert "shard='auto'" in message and "shard=False" in message


def test_shard_false_gives_each_rank_all_rows(ranks):
    assert [column(rank, "rows") for rank in ranks["whole"]] == [[[0, 1, 2, 3]]] * 2


@pytest.mark.parametrize("case", ["sampler", "sampler and auto"])
def test_distributed_sampler_is_not_sharded_again(ranks, case):
    assert [column(rank, "rows") for rank in ranks[case]] == [[[0, 2, 4, 6]], [[1, 3, 5, 7]]]


@pytest.mark.parametrize(
    ("case", "what", "mend"),
    [
        ("own stream", "stream", "shard=False"),
        ("own generator", "stream", "shard=False"),
        ("own Interleave", "stream", "shard=False"),
        ("own Streams", "source", "shard=False"),
        ("own sampler", "sampler", "shard=False"),
        ("own seed", "seed", "the same seed"),
        ("own storage", "storage", "in the same way on all ranks"),
        ("own machine", "machine", "the same range"),
        ("own machine by length", "machine", "the same range"),
        ("own dataset", "dataset", "without split_dataset_by_node"),
    ],
)
def test_an_order_that_differs_between_ranks_is_refused_without_waiting(ranks, case, what, mend):
    first, second = ranks[case]
    assert isinstance(first[0], list)  # The other rank had not begun.
    for message in second:
        assert f"the {what} on rank 1 differs from that on rank 0" in message and mend in message


def test_ranks_that_agree_or_split_nothing_are_not_refused(ranks):
    assert ranks["same dataset"] == [[list(range(rank, 40, 2))] * 2 for rank in (0, 1)]
    assert ranks["same Streams"] == [[100, 100]] * 2
    for case in ("one machine", "two machines"):
        first, second = ranks[case]
        assert sorted(first[0] + second[0]) == list(range(200))
    assert ranks["own and whole"] == [list(range(100))] * 2


def test_ranks_may_make_and_read_loaders_in_different_numbers_and_orders(ranks):
    assert ranks["alongside others"] == [[[6, 6], [25, 25], 5, None], [[6, 6], [25, 25], 5, 6]]


OTHER_EVALUATIONS = """
with torch.no_grad():
    model.module.bias.fill_(9)  # No loss is near 0, where rounding would be most of it.
uneven = dict(shard=bk.Shard(dist.get_rank(), 2, even=False))
for count in (1, 7):  # With one row, the second rank has only filler, or no step.
    part = {name: column[:count] for name, column in data.items()}
    rows = [dict(x=x, y=y) for x, y in zip(*part.values())]
    for source, options in [
        (part, dict(shard="auto")),
        (part, dict(shard="auto", pad_last=True)),
        (part, dict(transform=bk.transforms.Filter(bool), **uneven)),
        (iter(rows), uneven),
    ]:
        mean = evaluate(bk.Loader(source, 3, backend="torch", **options))
        assert abs(mean / losses(model.module, part).mean() - 1) < 1e-4, options
"""


def test_the_docs_train_under_torchrun_and_evaluate_as_one_process_would(documented, tmp_path):
    program, end, _ = documented["torchrun"].partition("dist.destroy_process_group()")
    (tmp_path / "train.py").write_text(program + OTHER_EVALUATIONS + end)
    torchrun("train.py", tmp_path)


def test_auto_follows_jax_distributed(tmp_path):
    program = """
        import json, sys
        from pathlib import Path

        import jax
        import numpy as np
        import pytest

        import batchkit as bk

        address, rank = sys.argv[1:]
        loader = bk.Loader({"i": np.arange(7)}, 3, shard="auto", backend="jax")
        jax.distributed.initialize(address, 2, int(rank), cluster_detection_method="deactivate")
        steps = [np.asarray(batch["i"])[batch.valid].tolist() for batch in loader]
        Path(f"{rank}.json").write_text(json.dumps(steps))

        from jax.experimental.multihost_utils import sync_global_devices

        own = bk.Loader(range(99), 3, shuffle=True, seed=int(rank), shard="auto")
        if rank == "0":
            list(own)
        sync_global_devices("rank 0 has read")
        if rank == "1":
            with pytest.raises(bk.SourceError, match="the seed on rank 1 differs"):
                list(own)

        def first(spec, rule, rows=4):
            mesh = jax.sharding.Mesh(jax.devices(), "rows")
            device = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
            options = dict(shard="auto", fields={"": rule}, backend="jax", device=device)
            return next(iter(bk.Loader([[1], [2, 2], [3], [4], [5]][:rows], 2, **options)))

        assert first(["rows"], bk.Pad(length=3)).shape == (4, 3)
        with pytest.raises(bk.BackendError, match="all hold the same"):
            first([], bk.Pad(length=3))
        with pytest.raises(bk.BackendError, match="another shape in each process"):
            first(["rows"], bk.Pad())
        with pytest.raises(bk.BackendError, match="pad_last=True"):
            first(["rows"], bk.Pad(length=3), rows=5)
    """
    address = f"127.0.0.1:{free_port()}"
    run_together([[*python_command(program), address, rank] for rank in "01"], tmp_path)
    assert written(tmp_path) == [[[0, 2], [4, 6]], [[1, 3], [5]]]
