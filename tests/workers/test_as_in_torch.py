"""Datasets that were written for torch's DataLoader give the same rows here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import python_env

pytestmark = [pytest.mark.main_env, pytest.mark.backend("torch")]
LIBRARIES = ["h5py", "lmdb", "sqlite", "zipfile", "albumentations", "torch", "webdataset"]
WAYS = ["inline", "forked", "forked with open handles", "fresh"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    program = Path(__file__).with_name("held_objects.py")
    command = [sys.executable, program, tmp_path_factory.mktemp("held")]
    done = subprocess.run(command, env=python_env(), capture_output=True, text=True, timeout=230)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("way", WAYS)
def test_the_rows_are_those_of_torchs_loader(report, way, library):
    assert len(report[way][library]) == 48
    assert report[way][library] == report["torch"][library]
    if library != "webdataset":  # torch's workers change its order.
        assert report[way][library] == report["torch's workers"][library]


@pytest.mark.parametrize("way", ["inline", "fresh"])
def test_a_polars_frame_that_the_program_has_used_can_be_filtered(report, way):
    assert report[way]["polars"] == report["torch"]["polars"]


def test_a_source_that_holds_a_frame_and_cannot_be_pickled_is_still_forked(report):
    assert report["unpicklable"] == [9600] * 3


@pytest.mark.parametrize("way", WAYS)
def test_a_shared_tensor_stays_shared(report, way):
    assert report[way]["shared"] == [1] * 48


def test_init_finds_torchs_worker_info_and_rows_do_not(report):
    first, second = report["info"]
    assert (first[:3], second[:3]) == ([0, 0, 2], [1, 1, 2])
    assert first[3] != second[3] and first[4] != second[4]
    assert first[5] and second[5]


def test_albumentations_draws_anew_for_each_row_with_or_without_reseeding(report):
    assert report["held"] == report["reseeded"] == {"distinct": 16, "warnings": []}
