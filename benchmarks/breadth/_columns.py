"""The types of column, the rules that each takes, and the same collation by hand."""

import datetime
import decimal
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import batchkit as bk

from ._compare import OFFSETS, PADDING

WIDTH = 32
_BUCKETS = 1_000_000
_NULLS = 0.05
_WORDS = [f"word{number * number}" for number in range(300)]
_START = datetime.datetime(2031, 1, 1)
_TURN = pa.struct([("role", pa.string()), ("content", pa.string())])


class Column(NamedTuple):
    """`value` makes a cell from a random number below 2**20. A table has `count` such columns.

    `copy` is for a cell that can be changed, which no batch may share with a list of samples.
    """

    type: pa.DataType
    value: Callable[[int], Any]
    count: int = 2
    copy: Callable[[Any], Any] | None = None
    in_json: bool = True


def _text(n: int) -> str:
    return " ".join(_WORDS[n % 290 : n % 290 + 1 + n % 9])


def _time(n: int) -> datetime.datetime:
    return _START + datetime.timedelta(seconds=n)


def _turns(n: int) -> list[dict[str, str]]:
    return [{"role": _WORDS[turn % 2], "content": _text(n + turn)} for turn in range(2 + n % 4)]


COLUMNS = {
    "int": Column(pa.int64(), int, 13),
    "float": Column(pa.float64(), lambda n: n / 8, 4),
    "bool": Column(pa.bool_(), lambda n: n % 2 == 0),
    "text": Column(pa.string(), _text),
    "category": Column(
        pa.dictionary(pa.int32(), pa.string()), lambda n: _WORDS[n % 20], in_json=False
    ),
    "bytes": Column(pa.binary(), lambda n: _text(n).encode(), in_json=False),
    "time": Column(pa.timestamp("us"), _time, in_json=False),
    "zoned": Column(
        pa.timestamp("us", "UTC"),
        lambda n: _time(n).replace(tzinfo=datetime.timezone.utc),
        1,
        in_json=False,
    ),
    "decimal": Column(pa.decimal128(12, 2), lambda n: decimal.Decimal(n) / 100, 1, in_json=False),
    "ids": Column(pa.list_(pa.int64()), lambda n: list(range(n, n + 1 + n % 48)), 1, list),
    "vector": Column(
        pa.list_(pa.float32(), WIDTH),
        lambda n: np.full(WIDTH, n, np.float32),
        1,
        np.ndarray.copy,
        in_json=False,
    ),
    "words": Column(pa.list_(pa.string()), lambda n: _text(n).split(), 1, list),
    "struct": Column(
        pa.struct([("n", pa.int64()), ("word", pa.string())]),
        lambda n: {"n": n, "word": _WORDS[n % 300]},
        1,
        dict,
    ),
    "turns": Column(pa.list_(_TURN), _turns, 1, lambda turns: list(map(dict, turns))),
}


@dataclass(frozen=True)
class Data:
    """An `id`, and some columns of one type, in whichever form a source needs."""

    kind: str
    nulls: bool
    rows: int
    seed: int
    only_ids: bool = False

    @functools.cached_property
    def names(self) -> list[str]:
        return [f"c{number}" for number in range(0 if self.only_ids else COLUMNS[self.kind].count)]

    @functools.cached_property
    def lists(self) -> dict[str, list[Any]]:
        rng, value = np.random.default_rng(self.seed), COLUMNS[self.kind].value
        lists: dict[str, list[Any]] = {"id": list(range(self.rows))}
        for name in self.names:
            lists[name] = list(map(value, rng.integers(2**20, size=self.rows).tolist()))
            for row in np.flatnonzero(rng.random(self.rows) < _NULLS * self.nulls).tolist():
                lists[name][row] = None
        return lists

    @functools.cached_property
    def samples(self) -> list[dict[str, Any]]:
        return [dict(zip(self.lists, row)) for row in zip(*self.lists.values())]

    @functools.cached_property
    def table(self) -> pa.Table:
        types = [("id", pa.int64()), *((name, COLUMNS[self.kind].type) for name in self.names)]
        return pa.table(self.lists, pa.schema(types))

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        dtype = "M8[us]" if self.kind == "time" else None
        return {k: np.array(v, None if k == "id" else dtype) for k, v in self.lists.items()}


data_of = functools.lru_cache(4)(Data)


class Rule(NamedTuple):
    """batchkit's rule for a field's name, and the same by hand for each form of a column.

    A tuple from one of those is a ragged column and its offsets.
    """

    ours: Callable[[str], Any] | None
    of_list: Callable[[list[Any]], Any]
    of_arrow: Callable[[pa.Array], Any]
    of_array: Callable[[np.ndarray], Any] | None = None
    keeps: bool = False
    drops: bool = False


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _same(values: Any) -> Any:
    return values


def _filled(values: list[Any], filler: Any) -> list[Any]:
    return [filler if value is None else value for value in values]


def _ragged_list(values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    values = _filled(values, ())
    offsets = np.cumsum([0, *map(len, values)])
    return np.fromiter(chain.from_iterable(values), np.int64, offsets[-1]), offsets


def _ragged_arrow(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    return array.flatten().to_numpy(), array.offsets.to_numpy().astype(np.int64)


def _padded(flat: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    lengths = np.diff(offsets)
    padded = np.full((len(lengths), lengths.max()), PADDING)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = flat
    return padded


def _cut(flat: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    places = offsets[:-1, None] + np.arange(WIDTH)
    taken = (flat.take(places, mode="clip") if flat.size else places).astype(np.int32)
    taken[places >= offsets[1:, None]] = PADDING
    return taken


def _vectors_of_list(values: list[Any]) -> np.ndarray:
    return np.concatenate(values, dtype=np.float32).reshape(-1, WIDTH)


def _vectors_of_arrow(array: pa.Array) -> np.ndarray:
    found = array.flatten().to_numpy().reshape(-1, WIDTH)
    if not array.null_count:
        return found
    vectors = np.zeros((len(array), WIDTH), np.float32)
    vectors[_numpy(array.is_valid())] = found
    return vectors


def _struct_of_list(values: list[Any]) -> dict[str, Any]:
    return {"n": np.array([v["n"] for v in values]), "word": [v["word"] for v in values]}


def _struct_of_arrow(array: pa.Array) -> dict[str, Any]:
    return {"n": _numpy(array.field("n")), "word": array.field("word").to_pylist()}


def _kept_of_arrow(array: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode().to_pylist()
    return array.to_pylist()


def _hashed(values: list[Any]) -> np.ndarray:
    digest, others = xxhash.xxh64_intdigest, _BUCKETS - 1
    return np.array([0 if text is None else 1 + digest(text.encode()) % others for text in values])


def rules(kind: str, nulls: bool) -> Iterator[tuple[str, Rule]]:
    """The rules that take a column of this type."""
    in_arrays = kind in ("ids", "vector")
    kept = Rule(
        None, _same, (lambda a: list(_numpy(a))) if in_arrays else _kept_of_arrow, list, True
    )
    yield "keep", kept._replace(ours=lambda _: bk.Keep())
    if kind in ("int", "text", "turns"):
        yield "drop", Rule(lambda _: bk.Drop(), _same, _same, _same, drops=True)
    if kind in ("text", "category"):
        yield (
            "hash",
            Rule(lambda _: bk.Hash(_BUCKETS), _hashed, lambda a: _hashed(_kept_of_arrow(a))),
        )
    if kind in ("text", "ids", "turns"):
        yield "function", kept._replace(ours=lambda _: _same)
    if kind in ("text", "category", "bytes", "zoned", "decimal", "words"):
        yield "default", kept
    elif kind in ("int", "float", "bool"):
        yield from _rules_of_numbers(kind, nulls)
    elif kind == "ids":
        missing = {"missing": []} if nulls else {}
        pad = bk.Pad(PADDING, **missing)
        by_hand = (lambda v: _padded(*_ragged_list(v))), (lambda a: _padded(*_ragged_arrow(a)))
        yield "pad", Rule(lambda _: pad, *by_hand)
        cut = bk.Pad(PADDING, length=WIDTH, truncate=True, dtype="int32", **missing)
        by_hand = (lambda v: _cut(*_ragged_list(v))), (lambda a: _cut(*_ragged_arrow(a)))
        yield "cut", Rule(lambda _: cut, *by_hand)
        ragged = _ragged_list, _ragged_arrow
        yield "ragged", Rule(lambda name: bk.Ragged(offsets=name + OFFSETS, **missing), *ragged)
    elif kind == "vector" and nulls:
        zeros = np.zeros(WIDTH, np.float32)
        by_hand = (lambda v: _vectors_of_list(_filled(v, zeros))), _vectors_of_arrow
        yield "missing", Rule(lambda _: bk.Stack(missing=zeros), *by_hand)
    elif kind == "vector":
        yield "default", Rule(None, _vectors_of_list, _vectors_of_arrow, _same)
    elif kind == "struct" and not nulls:
        yield "default", Rule(None, _struct_of_list, _struct_of_arrow)
    elif kind == "time" and not nulls:
        yield "stack", Rule(lambda _: bk.Stack(), lambda v: np.array(v, "M8[us]"), _numpy, _same)


def _rules_of_numbers(kind: str, nulls: bool) -> Iterator[tuple[str, Rule]]:
    zero = pa.scalar(0).cast(COLUMNS[kind].type)
    if nulls:
        yield "missing", Rule(
            lambda _: bk.Stack("float32", missing=0),
            lambda values: np.array(_filled(values, 0), np.float32),
            lambda array: _numpy(pc.fill_null(array, zero)).astype(np.float32),
        )  # fmt: skip
    else:
        yield "default", Rule(None, np.array, _numpy, _same)
        yield "cast", Rule(
            lambda _: bk.Stack("float32"),
            lambda values: np.array(values, np.float32),
            lambda array: _numpy(array).astype(np.float32),
            lambda array: array.astype(np.float32),
        )  # fmt: skip
