"""Build a RETRO dataset from a text, and train a tiny model with its neighbours and without.

    python examples/retro.py [TEXT] [--encoder sentence-transformers/all-MiniLM-L6-v2] [--out DIR]

The first nine tenths of the text are indexed and trained on, and the rest is held out. Needs torch,
faiss-cpu and tqdm; with --encoder, transformers too.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import batchkit as bk
from batchkit.retrieval import ChunkIndex, HuggingFaceEncoder, RetroDataset, build_dataset

CHUNK_LEN, CHUNKS_PER_SAMPLE, CONTEXT, WIDTH = 16, 8, 5, 48


class TinyRetro(nn.Module):
    """Predicts a character from the last few, and from what follows their like in a neighbour."""

    def __init__(self, characters: int, retrieves: bool) -> None:
        super().__init__()
        self.retrieves = retrieves
        self.embed = nn.Embedding(characters, WIDTH)
        self.context = nn.Linear(CONTEXT * WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 4 * WIDTH), nn.GELU())
        self.head.append(nn.Linear(4 * WIDTH, characters))

    def states(self, ids: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(self.embed(ids), (0, 0, CONTEXT - 1, 0))
        return self.context(padded.unfold(-2, CONTEXT, 1).flatten(-2))

    def forward(
        self, src: torch.Tensor, neighbors: torch.Tensor, neighbor_mask: torch.Tensor
    ) -> torch.Tensor:
        states = self.states(src)
        read = self.read(states, neighbors, neighbor_mask) if self.retrieves else 0 * states
        return self.head(torch.cat([states, read], -1))

    def read(
        self, states: torch.Tensor, neighbors: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        # A chunk's neighbours depend on all of it, so they may be seen only from its last place on.
        shift = CHUNK_LEN - 1
        queries = functional.pad(states[:, shift:], (0, 0, 0, shift)).unflatten(1, (-1, CHUNK_LEN))
        keys = self.states(neighbors[..., :-1]).flatten(2, 3)
        values = self.embed(neighbors[..., 1:]).flatten(2, 3)
        real = mask.repeat_interleave(2 * CHUNK_LEN - 1, -1)[:, :, None]
        scores = (queries @ keys.mT / WIDTH**0.5).masked_fill(~real, -torch.inf)
        # One more score, of 0, stands for reading nothing.
        weights = functional.pad(scores, (0, 1)).softmax(-1)[..., :-1]
        return functional.pad((weights @ values).flatten(1, 2)[:, :-shift], (0, 0, shift, 0))


def losses(model: TinyRetro, batch: bk.Batch) -> torch.Tensor:
    logits = model(batch["src"], batch["neighbors"], batch["neighbor_mask"])
    return functional.cross_entropy(logits.mT, batch["tgt"], reduction="none").mean(1)


def train(model: TinyRetro, dataset: RetroDataset, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in bk.Loader(dataset, 16, shuffle=True, batches_per_epoch=steps, backend="torch"):
        optimizer.zero_grad()
        losses(model, batch).mean().backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(model: TinyRetro, dataset: RetroDataset) -> np.ndarray:
    found = np.zeros(len(dataset))
    for batch in bk.Loader(dataset, 64, backend="torch"):
        found[batch.indices] = losses(model, batch).numpy()
    return found


def made_up_text() -> str:
    """Sayings that recur, and are too many for a tiny model to learn by heart.

    Every fifth word varies, since a neighbour may not be a copy of its sample.
    """
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 7))) for _ in range(3000)]
    sayings = [draw.choices(words, k=16) for _ in range(100)]
    return "".join(
        " ".join(draw.choice(words) if at % 5 == 4 else word for at, word in enumerate(saying))
        + ".\n"
        for saying in draw.choices(sayings, k=1500)
    )


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        return path.read_text(encoding)
    except OSError as error:
        sys.exit(f"error: {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"error: {path} is not a UTF-8 or UTF-16 text: {error}")


def run(text: str, encoder: str | None, folder: Path, steps: int) -> None:
    split = len(text) * 9 // 10
    known, unseen = text[:split], text[split:]
    if (folder / "index").exists():
        index = ChunkIndex.load(folder / "index", encoder and HuggingFaceEncoder(encoder))
        if index.corpus != known:
            sys.exit(f"error: {folder} was built from another text")
    else:
        index = ChunkIndex.build(known, CHUNK_LEN, encoder and HuggingFaceEncoder(encoder))
        index.save(folder / "index")
    held_out = build_dataset(
        index, folder / "held_out", corpus=unseen, chunks_per_sample=CHUNKS_PER_SAMPLE
    )
    training = build_dataset(index, folder / "training", chunks_per_sample=CHUNKS_PER_SAMPLE)
    print(f"{index}: {len(training):,} samples to train on, {len(held_out):,} held out")

    found = {}
    for name, retrieves in (("without", False), ("with", True)):
        torch.manual_seed(0)
        # The held-out alphabet is the index's, followed by any characters that are new.
        model = TinyRetro(len(held_out.alphabet), retrieves)
        train(model, training, steps)
        found[name] = evaluate(model, held_out)
        print(f"held-out loss {name} neighbours: {found[name].mean():.3f}")

    row = int(np.argmax(found["without"] - found["with"]))
    print(f"They helped most in row {row}, at character {split + held_out.offsets[row]:,}:")
    chunks = held_out.decode(held_out[row]["src"].reshape(-1, CHUNK_LEN))
    for chunk, offset in zip(chunks, held_out.neighbor_offsets[row, :, 0]):
        print(f"  {chunk!r:24} found {known[offset : offset + 2 * CHUNK_LEN]!r} at {offset:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: made up)")
    parser.add_argument("--encoder", help="a Hugging Face model (default: hashed n-grams)")
    parser.add_argument("--out", type=Path, help="keep the index and the datasets in this folder")
    parser.add_argument("--steps", type=int, default=300, help="for each model (default: 300)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    text = made_up_text() if args.text is None else read_text(args.text)
    least = 10 * (CHUNKS_PER_SAMPLE * CHUNK_LEN + 1)
    if len(text) < least:
        sys.exit(f"error: {args.text} has {len(text):,} characters, but {least:,} are needed")
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as temporary:
        run(text, args.encoder, args.out or Path(temporary), args.steps)


if __name__ == "__main__":
    try:
        main()
    except bk.BatchkitError as error:
        sys.exit(f"error: {error}")
