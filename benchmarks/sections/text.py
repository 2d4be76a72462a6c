"""How much of a batch is padding with ByLength, and how full Packed's rows are.

The rows are the paragraphs of the text that the retrieval section uses, counted in characters.
"""

import re
from collections.abc import Sequence
from typing import Any

from ..report import Report
from ..same_data import DifferentData
from ..workloads import named_text
from . import Options

BATCH_SIZE, BUDGET, PACKED_LENGTH, EPOCHS = 32, 16_384, 2048, 5


def paragraphs(text: str) -> list[str]:
    """What lies between blank lines; of a text that has none, the lines."""
    parts = re.split(r"\n\s*\n", text.strip())
    return parts if len(parts) > 1 else text.strip().splitlines()


def padding(rows: Sequence[Any], **options: Any) -> tuple[int, float, float]:
    """Batches in an epoch, the worst epoch's share of padding, and that of batches seen before."""
    import batchkit as bk

    loader = bk.Loader(rows, fields={"ids": bk.Pad(mask="mask")}, **options)
    worst, seen = 0.0, set()
    for _ in range(EPOCHS):
        batches = [(b.indices.tolist(), b["mask"].sum(), b["mask"].size) for b in loader]
        members, real, cells = zip(*batches)
        if sorted(row for batch in members for row in batch) != list(range(len(rows))):
            raise DifferentData("an epoch does not have each paragraph once")
        worst = max(worst, 1 - sum(real) / sum(cells))
        seen.update(map(frozenset, members))
    return len(loader), worst, (EPOCHS - len(seen) / len(loader)) / (EPOCHS - 1)


def fill(rows: Sequence[Any]) -> tuple[int, float]:
    """The packed rows, and the share of their cells that are text."""
    import batchkit as bk

    packed = bk.text.Packed(rows, PACKED_LENGTH, field="ids", too_long="split")
    real = sum(int((batch["segment_ids"] > 0).sum()) for batch in bk.Loader(packed, BATCH_SIZE))
    if real != sum(len(row["ids"]) for row in rows):
        raise DifferentData("the packed rows do not have each character once")
    return len(packed), real / (len(packed) * PACKED_LENGTH)


def run(report: Report, options: Options) -> None:
    import batchkit as bk

    name, text = named_text()
    texts = paragraphs(text)
    vocab = bk.text.Vocab.build(texts, tokenizer=list)
    rows = [{"ids": vocab.encode(paragraph)} for paragraph in texts]
    lengths = list(map(len, texts))
    budget = max(BUDGET, *lengths)
    plain = padding(rows, batch_size=BATCH_SIZE, shuffle=True)
    by_rows = padding(rows, batch_sampler=bk.ByLength(lengths, batch_size=BATCH_SIZE))
    by_cells = padding(rows, batch_sampler=bk.ByLength(lengths, max_tokens=budget))
    count, full = fill(rows)

    report.text("## Text")
    report.text(
        f"{len(rows):,} paragraphs of {name}, of up to {max(lengths):,} characters. Padding is "
        f"the worst of {EPOCHS} epochs. A batch is repeated if an earlier epoch had its members."
    )
    lines = {
        f"shuffled, batch_size={BATCH_SIZE}": plain,
        f"ByLength, batch_size={BATCH_SIZE}": by_rows,
        f"ByLength, max_tokens={budget}": by_cells,
    }
    report.table(
        ["", "batches", "padding", "repeated batches"],
        [[what, steps, f"{pad:.1%}", f"{same:.1%}"] for what, (steps, pad, same) in lines.items()],
    )
    report.text(f"Packed makes {count:,} rows of {PACKED_LENGTH:,}, which are {full:.2%} full.")
    what = f"Padding with ByLength, batches of {BATCH_SIZE}"
    report.target(what, "< 10%", f"{by_rows[1]:.1%}", by_rows[1] < 0.1)
    report.target(f"Packed rows of {PACKED_LENGTH:,}: full", ">= 99%", f"{full:.2%}", full >= 0.99)
