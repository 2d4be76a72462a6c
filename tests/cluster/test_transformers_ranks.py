"""track_rows and use_loader in a Trainer of two processes."""

from pathlib import Path

import pytest

from tests.cluster.test_ranks import real_rows, torchrun, written

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


@pytest.fixture(scope="module")
def folder(isolated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    torchrun(Path(__file__).with_name("transformers_rank.py"), folder)
    return folder


@pytest.fixture(scope="module")
def cases(folder):
    (first, _), (second, _) = written(folder)
    return {case: [first[case], second[case]] for case in first}


def test_records_name_the_rows_that_each_rank_saw(cases):
    for case, ranks in cases.items():
        for rank in ranks:
            assert [record["rows"] for record in rank["records"]] == rank["seen"], case


@pytest.mark.parametrize(("phase", "passes"), [("train", 2), ("eval", 1), ("predict", 1)])
def test_each_row_is_valid_once_a_pass_and_the_rest_is_filler(cases, phase, passes):
    for case, (first, second) in cases.items():
        if (case, phase) != ("resumed", "train"):
            records = [r for r in first["records"] + second["records"] if r["phase"] == phase]
            assert sorted(real_rows(records)) == sorted([*range(first["count"])] * passes), case
            assert not all(all(record["valid"]) for record in records), case


def test_weights_equal_an_untracked_runs(cases):
    for case, (first, second) in cases.items():
        assert first["weights"] == second["weights"] == first["plain"], case


def test_resumed_ranks_give_the_remaining_records_with_their_filler(cases):
    for whole, resumed in zip(cases["checkpoints"], cases["resumed"]):
        assert resumed["records"] == [record for record in whole["records"] if record["step"] >= 4]
        assert resumed["weights"] == whole["weights"]


def test_both_ranks_write_to_one_parquet_folder(folder):
    import pyarrow.parquet as pq

    rows = pq.read_table(folder / "rows").to_pylist()
    valid = sorted((row["rank"], row["row"]) for row in rows if row["valid"])
    assert valid == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 4)]
    assert len(rows) == 8


def test_a_loader_gives_each_row_to_one_rank_once_an_epoch(folder):
    records = [r for _, loaders in written(folder) for r in loaders["by number"][0]["records"]]
    assert sorted(real_rows(records)) == sorted([*range(13)] * 3)


@pytest.mark.parametrize("case", ["by number", "filtered"])
def test_ranks_on_a_loader_resume_within_an_epoch_to_the_same_weights(folder, case):
    runs = [loaders[case] for _, loaders in written(folder)]
    for whole, resumed in runs:
        assert resumed["records"] == whole["records"][5:]
        assert resumed["weights"] == whole["weights"] == runs[0][0]["weights"]
        if case == "by number":
            assert resumed["read"] == [row for r in resumed["records"] for row in r["rows"]]


def test_an_uneven_step_counts_each_row_once_in_loss_gradient_and_predictions(folder):
    for _, loaders in written(folder):
        for case, (found, wanted) in loaders["uneven"].items():
            assert found == pytest.approx(wanted, abs=1e-5), case


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_gathers_its_metrics_from_ranks_with_unequal_rows(folder, kind):
    first, second = (loaders[kind] for _, loaders in written(folder))
    assert sorted(first["first tokens"] + second["first tokens"]) == sorted([*range(3, 10)] * 2)
    assert first["weights"] == second["weights"]
