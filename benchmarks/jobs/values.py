"""Python's own values: chat turns that are kept as they are, and serde there and back."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..race import Pace
from ..report import Report
from . import Job, Measurement, Peer, Side, ours
from ._calls import compare_calls
from ._job import our_loader

BATCH = 256
ROWS = 64 * BATCH


def chats(count: int) -> list[dict[str, Any]]:
    """Two to eight turns, of 5 to 80 words each."""
    rng = np.random.default_rng(0)
    words = np.array([f"w{number}" for number in range(10_000)], object)

    def turn(number: int) -> dict[str, str]:
        content = " ".join(rng.choice(words, rng.integers(5, 81)))
        return {"role": ("user", "assistant")[number % 2], "content": content}

    return [{"id": i, "messages": list(map(turn, range(rng.integers(2, 9))))} for i in range(count)]


def write_chats(folder: Path) -> None:
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats(ROWS)))


def our_chats(folder: Path, num_workers: int) -> Any:
    import batchkit as bk

    source, fields = bk.sources.JsonLines(folder / "chats.jsonl"), {"messages": bk.Keep()}
    return our_loader(source, BATCH, shuffle=True, fields=fields, num_workers=num_workers)


class InMemory:
    def __init__(self, folder: Path) -> None:
        import msgspec

        self.lines = (folder / "chats.jsonl").read_bytes().splitlines()
        self.decode, self.rng = msgspec.json.Decoder().decode, np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for numbers in self.rng.permutation(ROWS).reshape(-1, BATCH).tolist():
            rows = [self.decode(self.lines[number]) for number in numbers]
            ids = np.array([row["id"] for row in rows])
            yield {"id": ids, "messages": [row["messages"] for row in rows]}


def there_and_back(report: Report, folder: Path, pace: Pace) -> None:
    import batchkit as bk

    tokens = np.random.default_rng(0).integers(50_000, size=(3, 8, 2048))
    arrays = dict(zip(["input_ids", "attention_mask", "labels"], tokens))
    cases = [
        ("512 chat rows", 0.7, chats(512)),
        ("8 x 2,048 tokens in 3 arrays", 0.3, arrays),
        ("the same in lists", 0.3, {name: array.tolist() for name, array in arrays.items()}),
    ]
    calls = [
        (
            name,
            goal,
            lambda value=value: bk.serde.loads(bk.serde.dumps(value), "numpy"),
            lambda value=value: pickle.loads(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)),
        )
        for name, goal, value in cases
    ]
    compare_calls(report, "serde", "pickle", calls, pace.rounds, repeats=20)


JOBS = [
    Job(
        "chat-turns",
        "JSON Lines of chat turns with Keep(), shuffled, in batches of 256",
        ours(our_chats),
        [Peer("lines in memory", 0.7, [Side("msgspec", InMemory)])],
        write_chats,
    ),
    Measurement("serde", "chat rows and tokens to bytes and back", there_and_back),
]
