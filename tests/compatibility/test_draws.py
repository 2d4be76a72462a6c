"""A released program keeps its batches and its random draws, to the byte. See draws.py."""

import json

import pytest

from tests.compatibility import draws
from tests.compatibility.draws import Pipeline, make_loader
from tests.support import run_python

pytestmark = pytest.mark.backend("torch")

RECORDS = draws.stored_records()
NEEDS = {"parquet": pytest.mark.main_env("pyarrow"), "hugging-face": pytest.mark.main_env}
FOR_WORKERS = [record for record in RECORDS if record["pipeline"]["source"] not in NEEDS][::8]
RENEWED = ("version", "source")  # Version 3 has fingerprints of its own.


def was_right(record):
    """A fresh run of a Mix shuffles by default. Its released states still resume as they did."""
    return record["pipeline"]["source"] != "mix"


def each(records):
    def case(record):
        pipeline = Pipeline(**record["pipeline"])
        marks = [NEEDS[pipeline.source]] if pipeline.source in NEEDS else []
        marks += [pytest.mark.gluonts] * ("gluonts" in pipeline)
        return pytest.param(pipeline, record, id=",".join(pipeline), marks=marks)

    return pytest.mark.parametrize(("pipeline", "record"), list(map(case, records)))


def check_two_epochs(record, delivered, skipped, state):
    assert delivered == record["delivered"]
    assert skipped == record["skipped"]
    released = {key: value for key, value in record["state"].items() if key not in RENEWED}
    assert {key: state[key] for key in released} == released


def test_every_choice_has_a_stored_record():
    for name, choices in draws.CHOICES.items():
        assert {record["pipeline"][name] for record in RECORDS} == set(choices)


@each(filter(was_right, RECORDS))
def test_a_pipeline_gives_its_released_draws_and_state(pipeline, record):
    check_two_epochs(record, *draws.two_epochs(make_loader(pipeline)))


@each(record for at, record in enumerate(RECORDS) if not (at % 4 and was_right(record)))
def test_a_released_state_resumes_with_the_released_draws(pipeline, record):
    assert draws.resumed(make_loader(pipeline), record["state"]) == record["resumed"]


@each(RECORDS[1::4])
def test_a_released_state_resumes_alike_with_another_batch_size(pipeline, record):
    assert draws.resumed(make_loader(pipeline, batch_size=13), record["state"]) == record["resized"]


@each(filter(was_right, RECORDS[2::8]))
def test_a_replay_gives_the_released_draws(pipeline, record):
    assert draws.digests([make_loader(pipeline).replay(1, 0)]) == record["replayed"]


@pytest.mark.gluonts
def test_the_gluonts_loader_gives_its_released_draws():
    assert draws.gluonts_loader_record() == json.loads(draws.GLUONTS_LOADER.read_text())


@pytest.fixture(scope="module")
def from_workers(request):
    # Other tests load frameworks that forbid a fork, and each spawned worker would import torch.
    code = """
        import json, sys
        from tests.compatibility import draws

        for record in json.load(sys.stdin):
            pipeline = draws.Pipeline(**record["pipeline"])
            with draws.make_loader(pipeline, num_workers=2) as loader:
                ran = draws.two_epochs(loader)
                print(json.dumps([pipeline, ran, draws.resumed(loader, record["state"])]))
    """
    chosen = [item for item in request.session.items if "from_workers" in item.fixturenames]
    records = [item.callspec.params["record"] for item in chosen]
    lines = run_python(code, input=json.dumps(records)).stdout.splitlines()
    return {Pipeline(*pipeline): rest for pipeline, *rest in map(json.loads, lines)}


@each(FOR_WORKERS)
def test_workers_give_the_released_draws_and_resume_with_them(pipeline, record, from_workers):
    ran, resumed = from_workers[pipeline]
    if was_right(record):
        check_two_epochs(record, *ran)
    assert resumed == record["resumed"]
