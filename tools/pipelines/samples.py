"""The kinds of value that a field can hold, and the kinds of sample that hold the fields."""

import collections
import dataclasses
import datetime as dt
import functools

import numpy as np


def _torch(make):
    def value(row):
        import torch

        return torch.from_numpy(make(row))

    return value


def _grid(row, shape=(3, 4), dtype="f4"):
    return (np.arange(int(np.prod(shape))).reshape(shape) + row).astype(dtype)


def _read_only(row):
    array = _grid(row)
    array.flags.writeable = False
    return array


JSON = {
    "int": lambda row: row * 3 - 7,
    "huge-int": lambda row: 2**53 + row,
    "beyond-int64": lambda row: 2**64 - 40 + row,
    "float": lambda row: row / 7,
    "nan": lambda row: [row / 3, float("nan"), -0.0, float("inf")][row % 4],
    "bool": lambda row: row % 3 == 0,
    "str": lambda row: "é😀w"[: row % 4] * (row % 3),
    "none": lambda row: None,
    "maybe-int": lambda row: row if row % 5 else None,
    "maybe-str": lambda row: str(row) if row % 5 else None,
    "maybe-ragged": lambda row: [row] * (row % 4) if row % 11 else None,
    "list": lambda row: [row, row + 1, -row],
    "nested-list": lambda row: [[row, 1], [2, row]],
    "ragged": lambda row: list(range(row, row + row * 7 % 6 + 1)),
    "ragged-or-empty": lambda row: list(range(row, row + row % 4)),
    "ragged-floats": lambda row: [row / 2] * (row % 3),
    "ragged-bools": lambda row: [row % 2 == 0] * (row % 3),
    "ragged-pairs": lambda row: [[row, at] for at in range(row % 3 + 1)],
    "ragged-with-none": lambda row: [row, None, 1][: row % 4],
    "empty": lambda row: [],
    "strings": lambda row: [str(row)] * (row % 3),
    "mapping": lambda row: {"p": row, "q": [row / 2, 1.0]},
}
TABLE = {
    **JSON,
    "bytes": lambda row: bytes([row % 256]) * (row % 3),
    "date": lambda row: dt.datetime(2031, 1, 1) + dt.timedelta(hours=row),
    "int32": np.int32,
    "uint8": lambda row: np.uint8(row % 256),
    "float32": lambda row: np.float32(row / 7),
    "float16": lambda row: np.float16(row / 7),
    "np-bool": lambda row: np.bool_(row % 2),
    "vector": functools.partial(_grid, shape=(4,)),
    "vector-int16": functools.partial(_grid, shape=(4,), dtype="i2"),
    "ragged-int32": lambda row: _grid(row, (row % 5,), "i4"),
    "ragged-float32": lambda row: _grid(row, (row % 5 + 1,)),
    "grid": _grid,
}
VALUES = {
    **TABLE,
    "complex": lambda row: row + 1j,
    "np-str": lambda row: np.str_(row),
    "np-time": lambda row: np.datetime64(row, "D"),
    "no-axes": np.array,
    "no-items": lambda row: np.zeros((0, 3), "f4"),
    "grid-uint8": functools.partial(_grid, dtype="u1"),
    "big-endian": functools.partial(_grid, dtype=">i4"),
    "text-array": lambda row: np.array([str(row), "a"]),
    "objects": lambda row: np.array([row, None], object),
    "large": functools.partial(_grid, shape=(96, 96)),
    "flipped": lambda row: _grid(row)[:, ::-1],
    "strided": lambda row: _grid(row, (6, 8))[1::2, 2:6],
    "transposed": lambda row: _grid(row, (4, 3)).T,
    "broadcast": lambda row: np.broadcast_to(_grid(row, (4,)), (3, 4)),
    "read-only": _read_only,
    "ragged-grid": lambda row: _grid(row, (row % 4 + 1, 2)),
    "list-of-scalars": lambda row: [np.float32(row), np.float32(0.5)],
    "list-of-arrays": lambda row: [_grid(row), _grid(row, (2,), "i8")],
    "pair": lambda row: (row, str(row)),
    "tensor": _torch(_grid),
    "tensor-scalar": _torch(np.array),
    "tensor-bool": _torch(lambda row: _grid(row) % 2 == 0),
    "tensor-view": _torch(lambda row: _grid(row, (4, 3)).T),
    "tensor-ragged": _torch(lambda row: _grid(row, (row % 5,), "i8")),
    "tensor-bfloat16": lambda row: _torch(_grid)(row).bfloat16(),
    "tensor-with-grad": lambda row: _torch(_grid)(row).requires_grad_(),
}
# Kinds that a batch can often hold together, by promotion or padding.
RELATED = [
    ["int", "float", "bool", "huge-int", "int32", "uint8", "float32", "no-axes", "tensor-scalar"],
    ["grid", "grid-uint8", "flipped", "transposed", "big-endian", "tensor", "tensor-view"],
    ["vector", "vector-int16", "list", "ragged", "ragged-floats", "ragged-int32", "empty"],
    ["str", "none", "bytes", "np-str", "strings", "empty"],
]
# The rows in which a field "kind/other/when" holds the other kind.
WHEN = {
    "odd-rows": lambda row: row % 2,
    "odd-blocks": lambda row: row // 32 % 2,
    "row-37": lambda row: row == 37,
}
NAMES = ("a", "b", "c")
Named = collections.namedtuple("Named", NAMES, defaults=[0] * len(NAMES))
Record = dataclasses.make_dataclass("Record", [(name, object, 0) for name in NAMES])
Record.__module__ = __name__
HOLDERS = {
    "dict": lambda fields, row: fields,
    "reordered": lambda fields, row: dict(reversed(fields.items())) if row % 40 > 32 else fields,
    "lacking": lambda fields, row: {**fields, "rare": 1} if row == 37 else fields,
    "nested": lambda fields, row: {"in": fields, "row": row},
    "ordered-dict": lambda fields, row: collections.OrderedDict(fields),
    "tuple": lambda fields, row: tuple(fields.values()),
    "list": lambda fields, row: list(fields.values()),
    "namedtuple": lambda fields, row: Named(**fields),
    "dataclass": lambda fields, row: Record(**fields),
    "bare": lambda fields, row: fields["a"],
}


def value(field, row):
    kind, *change = field.split("/")
    return VALUES[change[0] if change and WHEN[change[1]](row) else kind](row)


def sample(fields, holder, row):
    return HOLDERS[holder]({name: value(field, row) for name, field in zip(NAMES, fields)}, row)


def path(holder, number):
    """The path by which rules and transforms name a sample's field."""
    name = NAMES[number]
    return {"tuple": number, "list": number, "bare": "", "nested": f"in.{name}"}.get(holder, name)
