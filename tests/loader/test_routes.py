"""Each route has one home."""

import re

from tests.support import ROOT

PACKAGE = ROOT / "batchkit"
# The subclasses of Route and Pipeline, and what only a route may look into.
OWN = re.compile(
    r"\b(Batch|Block|Stream|Interleave|Lane)(Route|Pipeline)\b|\b(Lanes?)?Mark\b"
    r"|\b(task|block)\.(kind\b|note[.\[])|\bmark[.\[]\w|\broute\.name\b"
)


def test_nothing_outside_the_routes_asks_which_one_a_loader_takes():
    found = [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for package in ("_loader", "_workers", "_pipeline", "_order", "integrations/_ray")
        for path in (PACKAGE / package).glob("*.py")
        for line in path.read_text().splitlines()
        if OWN.search(line)
    ]
    assert not found


def test_only_the_base_class_and_the_choice_are_offered_to_other_packages():
    from batchkit import _routes

    assert _routes._OFFERS.split() == ["_choice", "_route"]
