"""On every route and rank, a released program keeps its batches, and its state resumes."""

import pytest

from tests.compatibility import draws, routes

pytestmark = pytest.mark.backend("torch")

RECORDS = routes.stored_records()


def was_right(record):
    """The release gave some ranks filler here, or kept each stream in one lane for good.

    It also gave each rank only some of ByFile's lanes, even of local files.
    """
    route, world, cycled = record["run"]
    if route.endswith("by-file") and world > 1:
        return False
    shuffles = route == "lanes-unequal"
    if cycled:
        return not (
            route == "lanes-weighted" or (route.startswith("lanes") and world > 1 and not shuffles)
        )
    return not (route in ("one-row-over", "one-row-over-padded", "by-length") and world > 1)


def each(records):
    def case(record):
        name = ",".join(map(str, [*record["run"], record["rank"]]))
        return pytest.param(record, id=name, marks=[pytest.mark.main_env] * ("by-file" in name))

    return pytest.mark.parametrize("record", list(map(case, records)))


def test_every_rank_of_every_route_has_a_stored_record():
    stored = [(*record["run"], record["rank"]) for record in RECORDS]
    assert sorted(stored) == sorted((*run, rank) for run in routes.RUNS for rank in range(run[1]))


@each(filter(was_right, RECORDS))
def test_a_route_gives_its_released_draws(record):
    loader = routes.make_loader(*record["run"], record["rank"])
    assert draws.two_epochs(loader)[0] == record["delivered"]


@each(RECORDS)
def test_a_released_state_finishes_its_epoch_as_it_would_have(record):
    loader = routes.make_loader(*record["run"], record["rank"])
    assert draws.resumed(loader, record["state"]) == record["resumed"]
