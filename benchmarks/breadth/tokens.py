"""Making and reading `Tokens` and `Packed`, and encoding text."""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

import batchkit as bk

from ._case import Case, Setting, Sides
from ._columns import data_of
from ._compare import PADDING, arrays, by_id
from ._plain import Order, by_rows, our_loader

LENGTH = 256
FORMS = ("array", "file", "table", "datasets", "list")
DOCUMENTS = {1: 1000, 32: 8000, 4096: 60_000}


def _documents(setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(setting.seed)
    offsets = np.cumsum([0, *rng.integers(8, LENGTH // 2, setting.rows)])
    return rng.integers(1, 50_000, offsets[-1], np.uint16), offsets


def _stored(form: str, setting: Setting) -> Any:
    flat, offsets = _documents(setting)
    if form == "array":
        return flat
    if form == "file":
        np.save(path := setting.folder / f"tokens-{setting.rows}.npy", flat)
        return path
    if form == "list":
        return [{"input_ids": ids} for ids in np.split(flat.astype(np.int32), offsets[1:-1])]
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, flat.astype(np.int32))})
    if form == "table":
        return table
    import datasets

    return datasets.Dataset(table, fingerprint="breadth")


def _opened(form: str, stored: Any) -> tuple[np.ndarray, Any]:
    """The tokens end to end, and where the documents start."""
    if form in ("array", "file"):
        return stored if form == "array" else np.asarray(np.load(stored, "r")), None
    if form == "list":
        rows = [row["input_ids"] for row in stored]
        return np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    column = (stored if form == "table" else stored.data.table)["input_ids"].chunk(0)
    return column.values.to_numpy(), column.offsets.to_numpy().astype(np.int64)


def _plain_tokens(form: str, stored: Any, shift: bool, batch: int, workers: int) -> Any:
    windows = sliding_window_view(_opened(form, stored)[0], LENGTH + shift)[::LENGTH]

    def make(rows: np.ndarray) -> dict[str, np.ndarray]:
        taken = windows[rows]
        made = {"input_ids": taken[:, :LENGTH].astype(np.int64)}
        return made | {"targets": taken[:, 1:].astype(np.int64)} if shift else made

    return by_rows(make, Order(len(windows), batch, shuffle=False), workers)


def _tokens(form: str, shift: bool, batch: int, workers: int, setting: Setting) -> Sides:
    stored = _stored(form, setting)
    ours = our_loader(setting, bk.sources.Tokens(stored, LENGTH, shift=shift), batch, workers)
    return Sides(ours.__iter__, _plain_tokens(form, stored, shift, batch, workers).__iter__, arrays)


def _making_tokens(form: str, setting: Setting) -> Sides:
    stored = _stored(form, setting)
    return Sides(
        lambda: [bk.Loader(bk.sources.Tokens(stored, LENGTH), 32, backend="numpy").peek()],
        lambda: [next(iter(_plain_tokens(form, stored, False, 32, 0)))],
        arrays,
    )


def _packed(form: str, batch: int, workers: int, setting: Setting) -> Sides:
    stored = _stored(form, setting)
    packed = bk.text.Packed(stored, LENGTH, field="input_ids", positions="positions")
    plan = [found.tolist() for found in packed.locate(np.arange(len(packed)))]
    dtypes = {name: np.asarray(value).dtype for name, value in packed[0].items()}
    flat, offsets = _opened(form, stored)
    offsets, counting = offsets.tolist(), np.arange(LENGTH)

    def make(rows: np.ndarray) -> dict[str, np.ndarray]:
        made = {name: np.zeros((len(rows), LENGTH), dtype) for name, dtype in dtypes.items()}
        ids, segments, positions = made["input_ids"], made["segment_ids"], made["positions"]
        for place, row in enumerate(rows.tolist()):
            end = 0
            for number, document in enumerate(plan[row], 1):
                tokens = flat[offsets[document] : offsets[document + 1]]
                start, end = end, end + len(tokens)
                ids[place, start:end] = tokens
                segments[place, start:end] = number
                positions[place, start:end] = counting[: end - start]
        return made

    plain = by_rows(make, Order(len(packed), batch, shuffle=False), workers)
    return Sides(our_loader(setting, packed, batch, workers).__iter__, plain.__iter__, arrays)


def _making_packed(form: str, setting: Setting) -> Sides:
    """The plain side packs by best fit too, so it needs the same number of rows."""
    stored = _stored(form, setting)

    def plain() -> list[list[int]]:
        lengths = np.diff(_opened(form, stored)[1])
        rows: list[list[int]] = []
        with_room: list[list[list[int]]] = [[] for _ in range(LENGTH + 1)]
        order, rooms = np.argsort(-lengths, kind="stable"), 0  # A bit for each room that a row has.
        for document, length in zip(order.tolist(), lengths[order].tolist()):
            if fitting := rooms >> length:
                room = length + (fitting & -fitting).bit_length() - 1
                row = with_room[room].pop()
                rooms ^= (not with_room[room]) << room
            else:
                rows.append(row := [])
                room = LENGTH
            row.append(document)
            with_room[room - length].append(row)
            rooms |= 1 << room - length
        return rows

    return Sides(lambda: bk.text.Packed(stored, LENGTH, field="input_ids"), plain, len)


def _encode(batch: int, workers: int, setting: Setting) -> Sides:
    texts = data_of("text", False, setting.rows, setting.seed).lists["c0"]
    rows = [{"id": row, "text": text} for row, text in enumerate(texts)]
    vocab = bk.text.Vocab.build(texts)
    encode = bk.text.Encode(vocab, "text")
    ids = {word: encode({"text": word})["text"][0].item() for word in set(" ".join(texts).split())}
    dtype = encode(rows[0])["text"].dtype

    def make(numbers: np.ndarray) -> dict[str, np.ndarray]:
        found = [[ids.get(w, 0) for w in rows[row]["text"].split()] for row in numbers.tolist()]
        padded = np.full((len(found), max(map(len, found))), PADDING, dtype)
        for place, row in enumerate(found):
            padded[place, : len(row)] = row
        return {"id": numbers, "text": padded}

    options = {"transform": encode, "fields": {"text": bk.Pad(PADDING)}, "shuffle": True}
    ours = our_loader(setting, rows, batch, workers, **options)
    return Sides(ours.__iter__, by_rows(make, Order(len(rows), batch), workers).__iter__, by_id)


def cases() -> Iterator[Case]:
    for (batch, rows), workers in product(DOCUMENTS.items(), (0, 2)):
        kinds = {
            f"tokens/{form}{'/shift' * shift}": functools.partial(_tokens, form, shift)
            for form, shift in product(FORMS, (False, True))
        }
        kinds |= {f"packed/{form}": functools.partial(_packed, form) for form in FORMS[2:]}
        for name, sides in {**kinds, "encode/list": _encode}.items():
            make = functools.partial(sides, batch, workers)
            yield Case(f"text/{name}/b{batch}/w{workers}", make, rows, batch, workers)
    for form in FORMS:
        make = functools.partial(_making_tokens, form)
        yield Case(f"first/tokens/{form}", make, 100_000, grows=True)
    for form in FORMS[2:]:
        make = functools.partial(_making_packed, form)
        yield Case(f"make/packed/{form}", make, 50_000, grows=True)
