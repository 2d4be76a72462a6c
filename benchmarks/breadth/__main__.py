"""Time generated cases against plain code that does the same work, and print the worst ratios."""

import argparse
import cProfile
import dataclasses
import heapq
import importlib
import pstats
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from ..report import Report
from . import FAMILIES
from ._case import MOST_GROWTH, Case, Result, checked, measure, run

GOAL = 0.5
BRIEF = 0.001


def all_cases() -> list[Case]:
    cases: list[Case] = []
    for family in FAMILIES:
        try:
            cases += importlib.import_module(f".{family}", __package__).cases()
        except ModuleNotFoundError as error:
            print(f"The family {family} is left out, since it needs {error.name}.", file=sys.stderr)
    return cases


def sampled(cases: list[Case], seed: int) -> list[Case]:
    """All cases, in an order whose every start has each kind of work and source.

    A group is the first two parts of a name. Its share grows with the root of its size.
    """
    rng, groups = random.Random(seed), defaultdict(list)
    for case in cases:
        groups[tuple(case.name.split("/")[:2])].append(case)
    places = {}
    for group in groups.values():
        rng.shuffle(group)
        for number, case in enumerate(group):
            places[case.name] = (number + rng.random()) / len(group) ** 0.5
    return sorted(cases, key=lambda case: places[case.name])


def profile(case: Case, seed: int, folder: Path, lines: int) -> None:
    with checked(case, case.rows, seed, folder) as sides, cProfile.Profile() as profiler:
        end = time.process_time() + 0.5
        while time.process_time() < end:
            run(sides.ours)
    functions = pstats.Stats(profiler).strip_dirs().stats
    total = sum(own for _, _, own, _, _ in functions.values())
    print(f"{case.name}\n  own  with callees     calls")
    for (file, line, name), (_, calls, own, whole, _) in heapq.nlargest(
        lines, functions.items(), key=lambda item: item[1][2]
    ):
        print(f"{own / total:5.0%} {whole / total:13.0%} {calls:9,}  {file}:{line} {name}")


def _rows(results: list[Result]) -> list[list[str]]:
    return [
        [
            each.case.name,
            f"{each.ratio:.3f}x",
            f"{1e3 * each.ours:.2f}",
            f"{1e3 * each.plain:.2f}",
            f"{each.case.rows:,}",
            "" if each.growth is None else f"{each.growth:.1f}",
        ]
        for each in results
    ]


def show(results: list[Result], worst: int) -> None:
    report = Report()
    header = ["case", "ratio", "our ms", "plain ms", "rows", "growth"]
    results = sorted(results, key=lambda result: result.ratio)
    single = [each for each in results if each.case.batch == 1]
    brief = [each for each in results if each.case.grows and each.ours < BRIEF]
    others = [each for each in results if each not in single and each not in brief]
    growing = [each for each in results if (each.growth or 0) > MOST_GROWTH]
    for title, chosen in [
        ("The worst ratios", others[:worst]),
        ("The worst on batches of one row", single[: worst // 4]),
        ("The worst of what is done once, within a millisecond", brief[: worst // 4]),
        (f"Over {MOST_GROWTH} times as long for ten times the rows", growing),
    ]:
        if chosen:
            report.text(f"## {title}")
            report.table(header, _rows(chosen))
    if others:
        report.text(
            f"Of the {len(others)} cases that the first table is chosen from, the median is "
            f"{statistics.median(each.ratio for each in others):.2f}x, and "
            f"{sum(each.ratio < GOAL for each in others)} are below {GOAL}x. "
            f"{len(growing)} grow faster than their input."
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the cases and their data")
    parser.add_argument("--cases", type=int, help="stop after this many cases")
    parser.add_argument("--seconds", type=float, help="stop after this long (default: 160)")
    parser.add_argument(
        "--only",
        action="append",
        metavar="PATTERN",
        help="only cases with this in their name, as in 'parquet/*nulls*/w0'; may be repeated",
    )
    parser.add_argument("--profile", nargs="+", metavar="CASE", help="profile our own process")
    parser.add_argument("--scale", type=int, default=1, help="multiply each case's rows by this")
    parser.add_argument("--list", action="store_true", help="only print the names of the cases")
    parser.add_argument(
        "--worst", type=int, default=20, help="how many ratios or functions to print"
    )
    args = parser.parse_args()

    cases = all_cases()
    if args.profile:
        cases = [case for case in cases if case.name in args.profile]
    elif args.only:
        cases = [c for c in cases if any(fnmatchcase(c.name, f"*{part}*") for part in args.only)]
    if not cases:
        parser.error("no case has such a name; --list prints the names")
    total, cases = len(cases), sampled(cases, args.seed)[: args.cases]
    cases = [dataclasses.replace(case, rows=case.rows * args.scale) for case in cases]
    if args.list:
        print("\n".join(sorted(case.name for case in cases)))
        return

    results, failures = [], []
    end = time.monotonic() + (args.seconds or (float("inf") if args.cases else 160))
    with tempfile.TemporaryDirectory() as folder:
        if args.profile:
            for case in cases:
                profile(case, args.seed, Path(folder), args.worst)
            return
        # Without a limit of the user's, the few cases that must come last are always run.
        for case in sorted(cases, key=lambda case: case.last):
            if time.monotonic() < end or (case.last and not args.seconds):
                try:
                    results.append(measure(case, args.seed, Path(folder)))
                except Exception as error:
                    failures.append(f"{case.name}: {type(error).__name__}: {error!s:.400}")
    print(
        f"Seed {args.seed} ran {len(results)} of {total:,} cases. A ratio is our speed over the "
        "plain side's, by CPU time unless there are workers.\n"
    )
    show(results, args.worst)
    if failures:
        sys.exit("\n".join(["These cases failed:", *failures]))


if __name__ == "__main__":
    main()
