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


CODES = {"int32": 4, "uint16": 8, "uint32": 9}


def litgpt(path, ids):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, CODES[ids.dtype.name], len(ids))
    path.with_suffix(".bin").write_bytes(header + ids.tobytes())
    return path.with_suffix(".bin")


def thirds(ids):
    return [len(part) for part in np.array_split(ids, 3)]


def _indexed(path, ids, lengths, count=b"", tail=b""):
    lengths = np.array(thirds(ids) if lengths is None else lengths, "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * ids.itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[ids.dtype.name], len(lengths)) + count
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + tail)
    return bare(path, ids)


def fairseq(path, ids, lengths=None):
    return _indexed(path, ids, lengths)


def megatron(path, ids, lengths=None, documents=None, modes=()):
    """``documents`` has the first sequence of each, and then the count of sequences."""
    if documents is None:
        documents = range(4 if lengths is None else len(lengths) + 1)
    tail = np.array(documents, "<i8").tobytes() + bytes(modes)
    return _indexed(path, ids, lengths, struct.pack("<Q", len(documents)), tail)


def datatrove(path, ids, lengths=None, beside=("index", "metadata")):
    ends = np.cumsum(thirds(ids) if lengths is None else lengths, dtype="<u8")
    data = {"index": ends.tobytes(), "metadata": b"gpt2|%d\n%d\n1 kT" % (ids.itemsize, len(ids))}
    for suffix in beside:
        path.with_suffix(f".ds.{suffix}").write_bytes(data[suffix])
    ids.tofile(path.with_suffix(".ds"))
    return path.with_suffix(".ds")


def with_offsets(ids, settings=b""):
    """The bytes of a chunk of litdata's, or with ``settings`` those of an MDS shard."""
    offsets = 20 + len(settings) + np.cumsum([0, *thirds(ids)]) * ids.itemsize
    return np.array([3, *offsets], "<u4").tobytes() + settings + ids.tobytes()


def rows_of(tokens, length, shift=False):
    """What Tokens is to give for a list of all the tokens."""
    starts = range(0, len(tokens) - length - shift + 1, length)
    names = {"input_ids": 0, "targets": 1} if shift else {"input_ids": 0}
    return [
        {name: tokens[start + by : start + by + length] for name, by in names.items()}
        for start in starts
    ]
