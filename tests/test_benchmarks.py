from dataclasses import replace

import numpy as np
import pytest

from benchmarks import by_hand, same_data
from benchmarks.contenders import batchkit, numpy, torch
from benchmarks.race import Pace, race
from benchmarks.workloads import TABLE, TOKENS, WORKLOADS

pytestmark = pytest.mark.main_env

BRIEF = Pace(rounds=1, seconds=0.01, warm_up=0)


def small(workload):
    return replace(workload, batch_size=4, steps=3)


def one_epoch(workload):
    batches = by_hand.Batches(workload.dataset(), workload.batch_size)
    return [batches[step] for step in range(workload.steps)]


def test_batchkit_and_a_peer_pass_the_check_and_are_timed():
    contenders = [batchkit.loader("batchkit", num_workers=2), torch.processes("numpy", 2)]
    results = race(small(TOKENS), contenders, BRIEF)
    assert [result.contender for result in results] == contenders
    assert all(result.rate > 0 for result in results)


def test_a_contender_with_other_data_stops_the_race(monkeypatch):
    other = same_data.expected(small(TOKENS))
    monkeypatch.setattr(same_data, "expected", lambda workload: other)
    with pytest.raises(same_data.DifferentData, match="bare numpy"):
        race(small(TABLE), [numpy.loop()], BRIEF)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_check_accepts_any_order_and_rejects_one_changed_value(workload):
    batches, wanted = one_epoch(small(workload)), same_data.expected(small(workload))
    assert same_data.digest(batches) == wanted
    next(iter(batches[1].values())).flat[5] += 1
    assert same_data.digest(batches) != wanted


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda batch, other: other, id="repeated batch"),
        pytest.param(lambda batch, other: {k: v[1:] for k, v in batch.items()}, id="lost row"),
        pytest.param(lambda batch, other: {"features": batch["features"]}, id="lost field"),
        pytest.param(lambda batch, other: {**batch, "label": other["label"]}, id="other labels"),
        pytest.param(
            lambda batch, other: {**batch, "label": batch["label"].astype(np.int32)}, id="narrowed"
        ),
    ],
)
def test_check_rejects_a_spoiled_batch(spoil):
    first, second, third = one_epoch(small(TABLE))
    spoiled = [spoil(first, second), second, third]
    assert same_data.digest(spoiled) != same_data.expected(small(TABLE))
