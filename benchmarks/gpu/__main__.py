import argparse
import sys
import tempfile
from pathlib import Path

from ..fresh import Failed
from ..report import Report
from . import __doc__ as about
from ._jobs import JOBS
from ._run import run


def main() -> None:
    names = [job.name for job in JOBS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=about)
    parser.add_argument(
        "names", nargs="*", metavar="job", help=f"{', '.join(names)} (default: all)"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a few small batches, and no targets")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"unknown job {unknown[0]!r}; choose from {', '.join(names)}")
    report = Report()
    report.machine()
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(report, Path(folder), args.names, args.device, args.tiny)
        except Failed as error:
            sys.exit(f"error: {error}")
    if report.targets:
        report.table(["", "target", "measured", "result"], report.targets)


if __name__ == "__main__":
    main()
