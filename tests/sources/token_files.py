"""Writers of each format of token files, from the formats' own descriptions."""

import struct

import numpy as np


def bare(path, ids):
    ids.tofile(path.with_suffix(".bin"))
    return path.with_suffix(".bin")


def npy(path, ids):
    np.save(path.with_suffix(".npy"), ids)
    return path.with_suffix(".npy")


def llmc(path, ids):
    header = np.zeros(256, "<i4")
    header[:3] = *{2: (20240520, 1), 4: (20240801, 7)}[ids.itemsize], len(ids)
    path.with_suffix(".bin").write_bytes(header.tobytes() + ids.tobytes())
    return path.with_suffix(".bin")


def megatron(path, ids):
    lengths = np.array([len(part) for part in np.array_split(ids, 3)], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * ids.itemsize
    code = {"int32": 4, "uint16": 8}[ids.dtype.name]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    bounds = np.arange(4, dtype="<i8")
    path.with_suffix(".idx").write_bytes(header + b"".join(map(bytes, (lengths, offsets, bounds))))
    return bare(path, ids)


def rows_of(tokens, length, shift=False):
    """What Tokens is to give for a list of all the tokens."""
    starts = range(0, len(tokens) - length - shift + 1, length)
    names = {"input_ids": 0, "targets": 1} if shift else {"input_ids": 0}
    return [
        {name: tokens[start + by : start + by + length] for name, by in names.items()}
        for start in starts
    ]
