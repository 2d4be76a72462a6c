import numpy as np
import pytest

from benchmarks.same_data import DifferentData

pytestmark = pytest.mark.main_env


@pytest.fixture(scope="module")
def cases():
    from benchmarks.breadth.__main__ import all_cases

    return all_cases()


def test_a_seed_chooses_cases_of_every_kind_that_have_names_of_their_own(cases):
    from benchmarks.breadth.__main__ import sampled

    def first(seed):
        return [case.name for case in sampled(cases, seed)[:600]]

    def kinds(names):
        return {name.partition("/")[0] for name in names}

    names, chosen = [case.name for case in cases], first(1)
    assert len(set(names)) == len(names)
    assert kinds(chosen) == kinds(names)
    assert chosen == first(1) != first(2)


def test_a_loader_gives_what_plain_code_does_on_a_sample_of_the_cases(cases, tmp_path):
    from benchmarks.breadth.__main__ import sampled
    from benchmarks.breadth._case import checked

    small = [case for case in cases if case.name.startswith("read/") and case.batch == 32]
    for case in sampled([case for case in small if not case.workers], 0)[:40]:
        with checked(case, 96, 0, tmp_path):
            pass


@pytest.mark.parametrize(
    "other",
    [
        {"id": np.arange(2), "x": np.array([[1, -1], [2, 4]])},
        {"id": np.arange(2), "x": np.array([[1, -1], [2, 3]], np.int32)},
        {"id": np.arange(2)[::-1], "x": np.array([[1, -1], [2, 3]])},
        {"id": np.arange(1), "x": np.array([[1]])},
    ],
    ids=["value", "dtype", "row", "lost row"],
)
def test_sides_that_differ_are_not_timed(other, tmp_path):
    from benchmarks.breadth._case import Case, Sides, measure
    from benchmarks.breadth._compare import by_id

    batch = {"id": np.arange(2), "x": np.array([[1, -1], [2, 3]])}
    case = Case("case", lambda _: Sides(lambda: [batch], lambda: [other], by_id), 2)
    with pytest.raises(DifferentData):
        measure(case, 0, tmp_path)
