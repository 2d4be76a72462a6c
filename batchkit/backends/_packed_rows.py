"""A batch of packed rows, as the arguments under which a transformers model keeps documents apart.

Such a model finds the documents by ``position_ids``, but only with no cache and no padding mask.
Flash attention does so only in a batch of one row, and must otherwise be given their bounds. A row
cannot hold an argument of the whole batch, so ``Packed`` marks each with ``use_cache=False``.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchkit._core._errors import CollateError

BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
LONGEST = ("max_length_q", "max_length_k")


def as_arguments(batch: dict[Any, Any]) -> dict[Any, Any]:
    """A numpy batch that has a field ``use_cache``; unchanged unless its rows are packed."""
    cache, positions = batch["use_cache"], batch.get("position_ids", ())
    arrays = type(cache) is type(positions) is np.ndarray
    if not (arrays and cache.dtype == bool and positions.ndim == 2 and not cache.any()):
        return batch
    # Arrays with no axis, since a loop may well call `to` on every value.
    made = {**batch, "use_cache": np.array(False)}
    mask = batch.get("attention_mask")
    if type(mask) is np.ndarray and mask.shape == positions.shape:
        if ((mask[:, :-1] == 0) & (mask[:, 1:] != 0)).any():
            raise CollateError(
                "the attention_mask of packed rows hides tokens before a row's end, and beside a "
                "mask the model lets the documents attend to each other.\n"
                "Take those tokens out before packing, or make a mask of four axes."
            )
        del made["attention_mask"]  # In a causal model, no token sees what comes after it.
    starts = positions == 0
    starts[:, :1] = True
    bounds = np.append(np.flatnonzero(starts), positions.size).astype(np.int32)
    longest = np.diff(bounds).max(initial=0)
    made.update({name: bounds.copy() for name in BOUNDS})
    made.update({name: np.array(longest, np.int64) for name in LONGEST})
    return made
