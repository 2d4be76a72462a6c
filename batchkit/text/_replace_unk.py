"""``replace_unk``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchkit._core._errors import name_type
from batchkit._core._tensors import Array

from ._arrays import on_host
from ._tokens import Token
from ._vocab import Vocab


def replace_unk(
    output: Any,
    attention: Any,
    source_tokens: Sequence[Sequence[Token | str]],
    vocab: Vocab,
    *,
    mask: Any = None,
    time_major: bool = False,
    attention_axes: str | None = None,
) -> list[list[str]]:
    """Each row of ``output`` as tokens, with the most-attended source token for each ``unk``.

    ``output`` holds ids of ``vocab``, as (batch, target). A row ends before its first ``eos``, and
    its other special tokens are left out. It may begin with a start token that ``attention`` has no
    step for. ``source_tokens`` has a token for each real source position, as ``Encode.tokens``
    gives them. ``mask``, as (batch, source), is true at those positions; it is needed if any row is
    padded. Padding and the source's start and end tokens are never chosen.

    ``attention`` holds weights or scores, as (batch, target, source), or (batch, heads, target,
    source) to be averaged over the heads. With ``time_major``, ``output`` is (target, batch),
    ``mask`` (source, batch) and ``attention`` (target, batch, source). ``attention_axes`` names any
    other order by the axes' initials, such as ``"bts"``. All may be tensors of any backend.

    torch's ``MultiheadAttention`` gives ``"bts"`` even for time-major inputs. With a subword
    tokenizer, what is copied is one piece's text, and not its whole word.
    """
    if not isinstance(vocab, Vocab):
        raise TypeError(
            f"vocab must be the output's bk.text.Vocab, not a {name_type(type(vocab))}."
        )
    if vocab.unk_id is None:
        raise ValueError("the vocabulary has no unk token to replace.\nMake it with unk='<unk>'.")
    ids = _batch_first(vocab._checked(output, "output"), "output", time_major)
    weights, axes = _weights(attention, attention_axes, time_major)
    rows, steps, width = weights.shape
    skipped = vocab._skipped()
    if ids.shape[1] == steps + 1 and skipped.issuperset(vocab.decode(ids[:, 0])):
        ids = ids[:, 1:]
    elif steps and vocab.bos_id is not None and vocab.bos_id == vocab.eos_id:
        # One token for both, as in GPT-2. At the start, it does not end the row.
        ids = ids.copy()
        ids[:, :1][ids[:, :1] == vocab.bos_id] = -1
    if ids.shape != (rows, steps):
        raise ValueError(
            f"output has {ids.shape[0]} rows of {ids.shape[1]} steps, but attention, read as "
            f"{axes!r}, has {rows} rows of {steps}.\nCheck time_major, and name attention's axes, "
            "as in attention_axes='bts' for batch, target, source."
        )
    real = _real_positions(mask, source_tokens, (rows, width), time_major)
    restored = []
    for row, tokens in enumerate(source_tokens):
        # Text is copied even where it spells a special token; a plain string may be no text.
        words = [t.text if isinstance(t, Token) else _word(t, skipped) for t in tokens]
        choices = [word for word in words if word]
        positions = real[row][np.array([bool(word) for word in words], bool)]
        line = []
        for step, number in enumerate(ids[row].tolist()):
            if number == vocab.eos_id:
                break
            if number < 0 or (token := vocab.tokens[number]) in skipped:
                continue
            if number == vocab.unk_id:
                scores = weights[row, step, positions]
                known = np.flatnonzero(~np.isnan(scores))
                token = choices[known[scores[known].argmax()]] if len(known) else token
            line.append(token)
        restored.append(line)
    return restored


def _word(token: Any, skipped: frozenset[str]) -> str:
    if not isinstance(token, str):
        raise TypeError(
            f"source_tokens holds the {name_type(type(token))} {token!r:.60}, not a token.\n"
            "Pass encode.tokens(source, batch.indices)."
        )
    return "" if token in skipped else token


def _batch_first(array: Array, name: str, time_major: bool) -> Array:
    if array.ndim != 2:
        raise ValueError(
            f"{name} has shape {array.shape}, and needs two axes: the rows and their steps."
        )
    return array.T if time_major else array


def _weights(attention: Any, axes: str | None, time_major: bool) -> tuple[Array, str]:
    """The attention as (batch, target, source), and how its axes were read."""
    array = on_host(attention, "attention")
    if axes is None:
        axes = "bhts" if array.ndim == 4 else "tbs" if time_major else "bts"
    if sorted(axes) not in (sorted("bts"), sorted("bhts")):
        raise ValueError(
            f"attention_axes must name b(atch), t(arget), s(ource) and any h(eads) once each, as "
            f"in 'bts', not {axes!r}."
        )
    if array.ndim != len(axes):
        raise ValueError(
            f"attention has shape {array.shape}, and needs the axes {axes!r}: b(atch), t(arget), "
            "s(ource) and any h(eads).\nOf several layers, pass one."
        )
    array = array.transpose([axes.index(axis) for axis in "bhts" if axis in axes])
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float32)
    return array.mean(axis=1) if "h" in axes else array, axes


def _real_positions(
    mask: Any, source_tokens: Sequence[Sequence[Any]], shape: tuple[int, int], time_major: bool
) -> list[Array]:
    """For each row, where its source tokens are."""
    rows, width = shape
    if len(source_tokens) != rows or any(isinstance(row, (str, Token)) for row in source_tokens):
        raise ValueError(
            f"source_tokens must have a list of tokens for each of the {rows} rows.\n"
            "Pass encode.tokens(source, batch.indices)."
        )
    if mask is None:
        real = np.ones(shape, bool)
    else:
        real = _batch_first(on_host(mask, "mask"), "mask", time_major)
        if real.shape != shape:
            raise ValueError(
                f"mask has {real.shape[0]} rows of {real.shape[1]} positions, but attention has "
                f"{rows} rows of {width}.\nPass the source's mask, and check time_major."
            )
        if not ((real == 0) | (real == 1)).all():
            raise ValueError("mask must be true or 1 at real positions, and false or 0 at padding.")
    positions = [np.flatnonzero(row) for row in real]
    for row, (found, tokens) in enumerate(zip(positions, source_tokens)):
        if len(found) == len(tokens):
            continue
        what = f"row {row} of the batch has {len(tokens)} source tokens, but"
        if mask is None and len(tokens) < width:
            raise ValueError(
                f"{what} attention has {width} source positions.\nTo say where the padding is, "
                "pass mask=, the field that bk.Pad(mask=...) adds."
            )
        raise ValueError(
            f"{what} {len(found)} real source positions.\nPass encode.tokens(source, "
            "batch.indices), which has the start and end tokens, and a mask that is true where "
            "there is no padding. To cut long rows, use Encode's max_length."
        )
    return positions
