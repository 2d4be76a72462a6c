"""Train a small quasi-recurrent network (Bradbury et al., 2016) to write text, letter by letter.

    python examples/qrnn.py [TEXT] --steps 300

Each paragraph of the text file is a row. Rows are padded into time-major batches, and the only
recurrence in the model is bk.ops.forget_mult. Needs torch.
"""

import argparse
import itertools
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import batchkit as bk

LONGEST, BATCH, EMBEDDING, HIDDEN = 128, 32, 32, 192
PADDING = -100  # The target that cross_entropy leaves out.
FIELDS = {
    "letters": bk.Pad(time_major=True, lengths="lengths"),
    "next": bk.Pad(PADDING, time_major=True),
}


class Layer(nn.Module):
    """Gates from each two neighbouring steps, all at once; then the recurrence."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.gates = nn.Linear(2 * inputs, 3 * HIDDEN)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        previous = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
        z, f, o = self.gates(torch.cat([previous, x], -1)).chunk(3, -1)
        return o.sigmoid() * bk.ops.forget_mult(f.sigmoid(), z.tanh(), lengths=lengths)


class Model(nn.Module):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(letters, EMBEDDING)
        self.layers = nn.ModuleList([Layer(EMBEDDING), Layer(HIDDEN)])
        self.choose = nn.Linear(HIDDEN, letters)

    def forward(self, letters: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        x = self.embed(letters)
        for layer in self.layers:
            x = layer(x, lengths)
        return self.choose(x)

    def bits(self, batch: bk.Batch) -> torch.Tensor:
        """The loss of the batch's letters, summed."""
        scores = self(batch["letters"], batch["lengths"]).flatten(0, 1)
        nats = nn.functional.cross_entropy(scores, batch["next"].flatten(), reduction="sum")
        return nats / np.log(2)


def made_up_text() -> str:
    rng = np.random.default_rng(0)
    words = (
        ["The king", "My lady", "A fool", "Thy brother", "The old nurse"],
        ["loves", "fears", "remembers", "has lost", "will follow"],
        ["the crown.", "the night.", "a letter.", "his horse.", "the sea."],
    )
    lines = (" ".join(map(rng.choice, words)) for _ in itertools.count())
    return "\n\n".join("\n".join(itertools.islice(lines, rng.integers(1, 5))) for _ in range(1000))


def read_text(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32.
    except OSError as error:
        sys.exit(f"error: {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"error: {path} is not Unicode text ({error}). Unpack it, or save it as UTF-8.")
    return "\n".join(line.rstrip() for line in text.replace("\ufeff", "").splitlines())


def rows_of(text: str, alphabet: list[str]) -> list[dict[str, np.ndarray]]:
    """Each paragraph, in pieces if it is long, with the letter that follows each letter."""
    numbers, rows = {letter: number for number, letter in enumerate(alphabet)}, []
    for paragraph in filter(None, re.split(r"\n{2,}", text.strip())):
        coded = np.array([numbers[letter] for letter in f"\n{paragraph}\n\n"])
        for start in range(0, len(coded) - 1, LONGEST):
            piece = coded[start : start + LONGEST + 1]
            rows.append({"letters": piece[:-1], "next": piece[1:]})
    return rows


@torch.no_grad()
def score(model: Model, rows: list[dict[str, np.ndarray]]) -> float:
    with bk.Loader(rows, BATCH, fields=FIELDS, backend="torch") as loader:
        return sum(model.bits(batch).item() for batch in loader) / sum(len(r["next"]) for r in rows)


@torch.no_grad()
def write(model: Model, alphabet: list[str], length: int) -> str:
    written = [alphabet.index("\n")]
    for _ in range(length):
        scores = model(torch.tensor(written[-LONGEST:])[:, None])[-1, 0]
        written.append(int(torch.multinomial((scores / 0.7).softmax(0), 1)))
    return "".join(alphabet[number] for number in written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", help="a text file (default: made-up sentences)")
    parser.add_argument("--steps", type=int, default=300, help="batches to train on")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    text = made_up_text() if args.text is None else read_text(args.text)
    alphabet = sorted({"\n", *text})
    rows = rows_of(text, alphabet)
    if len(rows) < 2:
        sys.exit(f"error: {args.text} is too short: one paragraph must train, and another test.")
    split = -max(1, len(rows) // 20)
    train, test = rows[:split], rows[split:]
    print(f"{len(rows):,} rows of {len(alphabet)} different letters")

    torch.manual_seed(0)
    model, start = Model(len(alphabet)), time.monotonic()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {"shuffle": True, "batches_per_epoch": args.steps, "backend": "torch"}
    with bk.Loader(train, BATCH, fields=FIELDS, **options) as loader:
        for step, batch in enumerate(loader, 1):
            loss = model.bits(batch) / batch["lengths"].sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 100 == 0:
                print(f"step {step}: {loss.item():.2f} bits a letter", flush=True)
    print(f"trained in {time.monotonic() - start:.0f} s", file=sys.stderr)

    counts = 1 + np.bincount(np.concatenate([row["next"] for row in train]), None, len(alphabet))
    by_count = -np.log2(counts / counts.sum())[np.concatenate([row["next"] for row in test])].mean()
    print(f"held out: {score(model, test):.2f} bits a letter; by frequency alone, {by_count:.2f}")
    sys.stdout.reconfigure(errors="replace")  # The terminal may lack some of the letters.
    print(write(model, alphabet, 300))


if __name__ == "__main__":
    main()
