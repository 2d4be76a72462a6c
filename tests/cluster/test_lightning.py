"""Lightning's DDP, accelerate and Keras on two ranks."""

from pathlib import Path

import pytest

import batchkit as bk
from tests.cluster.test_ranks import torchrun, written
from tests.support import Rows

pytestmark = [pytest.mark.cluster, pytest.mark.main_env]


@pytest.fixture(scope="module")
def ranks(isolated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    torchrun(Path(__file__).with_name("lightning_rank.py"), folder)
    return written(folder)


def share(rank, epochs):
    loader = bk.Loader(Rows(11), 5, shuffle=True, shard=bk.Shard(rank, 2))
    return [batch.indices[batch.valid].tolist() for _ in range(epochs) for batch in loader]


def test_each_rank_trains_on_its_own_shard_to_the_same_weights(ranks):
    first, second = (rank["unbroken"] for rank in ranks)
    assert [first["rows"], second["rows"]] == [share(0, 2), share(1, 2)]
    assert first["weights"] == second["weights"]


def test_neither_lightning_nor_accelerate_shards_a_dataloader_again(ranks):
    for number, rank in enumerate(ranks):
        assert rank["as_dataloader"] == rank["unbroken"]
        assert rank["predict"] == rank["accelerate"] == share(number, 1)
        assert "another DataLoader" in rank["rebuilt"]


def test_ranks_resume_from_any_checkpoint_to_the_same_weights(ranks):
    for rank in ranks:
        rows, weights = rank["unbroken"]["rows"], rank["unbroken"]["weights"]
        assert rank["steps"] == [{"rows": rows[step:], "weights": weights} for step in (1, 2, 3)]
        assert rank["epoch"] == {"rows": rows[2:], "weights": weights}
        assert rank["blocks resumed"] == {**rank["blocks"], "rows": rank["blocks"]["rows"][3:]}


def test_lightnings_metrics_gathers_and_predictions_have_each_row_once(ranks):
    for first, second in zip(*(rank["validated"] for rank in ranks), strict=True):
        assert first[0] == second[0] == pytest.approx({"mean row": 5, "rows": 11, "metric": 5})
        assert first[1] == second[1] == list(range(11))
        assert sorted(row for rows in first[2] + second[2] for row in rows) == list(range(11))


def test_accelerate_gathers_each_row_once(ranks):
    for rank in ranks:
        assert [rows for rows, _ in rank["gathered"]] == [[list(range(11))] * 3] * 5
        assert rank["gathered"][-1][1] == 1, "a rank with no row gave a loss"


def test_keras_counts_no_filler_or_refuses_the_step_on_every_rank(ranks):
    whole, *shared = ranks[0]["keras losses"]
    assert shared == pytest.approx([whole] * 4, rel=1e-5)
    assert [rank["keras"][0] for rank in ranks] == [6, 5]
    assert all("[1, 0] rows at step 5" in rank["keras"][1] for rank in ranks)


def test_a_loader_with_no_shard_is_refused(ranks):
    for rank in ranks:
        assert "shard='auto'" in rank["no shard"]
        assert "shard='auto'" in rank["accelerate, no shard"]
