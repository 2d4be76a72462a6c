"""The time to index small remote shards through a cache of half their size.

Run `tools/loopback-only python -m benchmarks.full_cache`. Ten times as many shards may take
twelve times as long.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import batchkit as bk
from tests.servers import Server

from .report import Report

SHARD = (b'{"text": "%s"}\n' % (b"x" * 1000)) * 8


def index(server: Server, count: int) -> tuple[float, float]:
    """Seconds by the clock, and of this process's CPU time."""
    with tempfile.TemporaryDirectory() as cache:
        start, spent = time.perf_counter(), time.process_time()
        url = server.url(f"{{0..{count - 1}}}.jsonl")
        bk.sources.JsonLines(url, **server.where(cache, len(SHARD) * count // 2))
        return time.perf_counter() - start, time.process_time() - spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2000, help="the smaller count")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    counts = args.shards, 10 * args.shards
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        for number in range(counts[1]):
            Path(folder, f"{number}.jsonl").write_bytes(SHARD)
        index(server, 20)  # For the imports.
        rounds = [[index(server, count) for count in counts] for _ in range(args.rounds)]
    few, many = ([*map(statistics.median, zip(*times))] for times in zip(*rounds))
    rows = [few, many, [large / small for small, large in zip(few, many)]]
    names = [*(f"{count:,} shards" for count in counts), "ratio"]
    table = [[name, *(f"{value:.1f}" for value in row)] for name, row in zip(names, rows)]
    Report().table(["", "seconds", "CPU seconds"], table)


if __name__ == "__main__":
    main()
