from dataclasses import replace

import numpy as np
import pytest

from benchmarks.jobs import Side, by_file, in_memory, padded
from benchmarks.jobs._race import race
from benchmarks.jobs._rows import digest
from benchmarks.jobs._show import folder_for, show
from benchmarks.race import Pace
from benchmarks.report import Report
from benchmarks.same_data import DifferentData

pytestmark = pytest.mark.main_env

BRIEF = Pace(rounds=1, seconds=0)


def test_each_job_and_file_of_jobs_has_a_name_of_its_own():
    files = by_file()
    for name, jobs in files.items():
        others = [job.name for other in files if other != name for job in files[other]]
        assert name not in others
        assert len({job.name for job in jobs} - set(others)) == len(jobs)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


def parquet_job():
    job = padded.JOBS[-1]
    return replace(job, ours=job.ours[:1])


def test_a_job_is_checked_timed_and_held_to_its_target(data, capsys):
    report = Report()
    show(report, [parquet_job()], data, BRIEF)
    ((what, goal, measured, _),) = report.targets
    assert (what, goal) == ("padded-parquet: batchkit / a table in memory", ">= 2x")
    assert float(measured.removesuffix("x")) > 0
    assert "take and a masked assignment" in capsys.readouterr().out


def test_a_side_with_other_data_stops_the_job(data):
    job = parquet_job()
    as_int64 = Side("from JSON", padded.our_rows, {"storage": "jsonl", "num_workers": 0})
    with pytest.raises(DifferentData, match="from JSON"):
        race(replace(job, ours=[as_int64]), folder_for(job, data), BRIEF)


def test_the_check_ignores_order_and_padding_but_no_change_to_a_row():
    def batch(tokens, names, dtype="i4"):
        return {"tokens": np.array(tokens, dtype), "name": list(names)}

    wanted = digest([batch([[1, 2, 3], [4, 0, 0]], "ab"), batch([[5]], "c")])
    assert digest([batch([[5], [4]], "cb"), batch([[1, 2, 3]], "a")]) == wanted
    for spoiled in (
        [batch([[5], [4]], "cb"), batch([[1, 3, 2]], "a")],
        [batch([[5], [4]], "bc"), batch([[1, 2, 3]], "a")],
        [batch([[5], [4]], "cb"), batch([[1, 2, 3]], "a", "i8")],
        [batch([[5], [4]], "cb")],
        [batch([[5], [4], [4]], "cbb"), batch([[1, 2, 3]], "a")],
    ):
        assert digest(spoiled) != wanted


@pytest.mark.parametrize("crop", in_memory.CROPS.values(), ids=list(in_memory.CROPS))
def test_the_check_of_crops_counts_only_true_crops_of_the_right_image(crop):
    rng = np.random.default_rng(0)
    images = [crop.at_random(s, rng)["image"] for s in in_memory.labelled_pictures()[:4]]
    assert crop.check([{"image": images, "label": np.arange(4)}])[0] == [0, 1, 2, 3]
    assert crop.check([{"image": images, "label": np.array([0, 2, 1, 3])}])[0] == [0, 3]
