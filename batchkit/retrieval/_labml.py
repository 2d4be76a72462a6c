"""Reading the JSON file that labml's RETRO tutorial writes."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from batchkit._core._errors import SourceError
from batchkit.sources._records._text_file import TextFile

from ._corpus import Corpus
from ._folder import checksum, stored_alphabet
from ._samples import Samples

_REMEDY = "The file must be a list of [src, tgt, neighbours], as labml's build_dataset writes it."


def read_labml(path: str, drop_short: bool) -> Samples:
    rows = _rows(path)
    chunks = len(rows[0][2])
    chunk_len = -(-len(rows[0][0]) // chunks)  # Rounded up, since this may be the short sample.
    span = chunks * chunk_len
    # The tutorial forgets the target's extra character when it checks that a sample fits.
    if len(rows[-1][0]) == len(rows[-1][1]) == span - 1:
        note = f"{path}: the last sample, {len(rows) - 1}, is one character short"
        if len(rows) == 1:
            raise SourceError(f"{note}, and there is no other.\nBuild it from a longer text.")
        if not drop_short:
            raise SourceError(f"{note}.\nTo leave it out, pass drop_short=True.")
        rows.pop()

    parts, size = [], 0
    offsets = np.empty(len(rows), np.int64)
    k = max(len(found) for row in rows for found in row[2])
    neighbor_offsets = np.full((len(rows), chunks, max(k, 1)), -1, np.int64)
    leaks = np.zeros(neighbor_offsets.shape, bool)
    for number, (src, tgt, neighbors) in enumerate(rows):
        if (len(src), len(neighbors)) != (span, chunks):
            problem = f"{len(src)} characters and {len(neighbors)} chunks, not {span} and {chunks}"
            raise _bad(path, number, f"it has {problem}")
        if len(tgt) != span or tgt[:-1] != src[1:]:
            raise _bad(path, number, "tgt is not src moved on by one character")
        offsets[number] = size
        parts.append(own := src + tgt[-1])
        size += span + 1
        for chunk, found in enumerate(neighbors):
            # An empty one is faiss's -1, which the tutorial takes for an offset.
            for place, neighbor in enumerate(filter(None, found)):
                if len(neighbor) != 2 * chunk_len:
                    problem = f"has {len(neighbor)} characters, not {2 * chunk_len}"
                    raise _bad(path, number, f"a neighbour of chunk {chunk} {problem}")
                neighbor_offsets[number, chunk, place] = size
                leaks[number, chunk, place] = _overlaps(neighbor, own, chunk_len)
                parts.append(neighbor)
                size += len(neighbor)
    # With one chunk and no neighbour, a sample alone is shorter than a neighbour.
    corpus = Corpus.of("".join(parts).ljust(2 * chunk_len, parts[0][0]))
    items, alphabet = corpus.items, corpus.alphabet
    fingerprint = checksum(stored_alphabet(alphabet), chunk_len, items, neighbor_offsets)
    neighbor_offsets[leaks] = -1  # After the fingerprint, which stands for the file.
    return Samples(items, offsets, items, neighbor_offsets, chunk_len, alphabet, fingerprint, None)


def _overlaps(neighbor: str, own: str, chunk_len: int) -> bool:
    """Whether it is a part of the sample, or holds more than a chunk of its start or its end."""
    return neighbor in own or own[: chunk_len + 1] in neighbor or own[-chunk_len - 1 :] in neighbor


def _rows(path: str) -> list[Any]:
    if os.path.isdir(path):
        raise SourceError(
            f"{path} is a folder.\nGive the JSON file, or open a built one with RetroDataset(path)."
        )
    data = b"".join(TextFile(path).blocks())
    try:
        rows = json.loads(data.decode("utf-8-sig"))
    except json.JSONDecodeError as cause:
        place = f"line {cause.lineno}, column {cause.colno}"
        raise SourceError(f"{path}, {place}: it is not JSON ({cause.msg}).\n{_REMEDY}") from cause
    except UnicodeError as cause:
        raise SourceError(f"{path} is not UTF-8: {cause}.\nSave it as UTF-8.") from cause
    except (ValueError, RecursionError) as cause:
        raise SourceError(f"{path} cannot be read as JSON: {cause}.\n{_REMEDY}") from cause
    if not isinstance(rows, list) or not rows:
        raise SourceError(f"{path} holds no list of samples.\n{_REMEDY}")
    for number, row in enumerate(rows):
        match row:
            case [str(src), str(), list(neighbors)] if src and neighbors:
                if all(isinstance(found, list) for found in neighbors) and all(
                    isinstance(neighbor, str) for found in neighbors for neighbor in found
                ):
                    continue
        raise _bad(path, number, "it is not two strings and a list of strings for each chunk")
    return rows


def _bad(path: str, number: int, problem: str) -> SourceError:
    return SourceError(f"{path}, sample {number}: {problem}.\n{_REMEDY}")
