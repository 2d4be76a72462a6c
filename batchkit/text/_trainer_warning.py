"""The warning for packed rows that transformers' Trainer reads without their positions."""

from __future__ import annotations

import sys
import warnings

from batchkit._core import _rng


def warn_under_trainer(positions: str | None) -> bool:
    """Warn if a Trainer seems to be reading rows whose positions have this name, and say if so.

    A Trainer drops fields out of its dataset's sight, so this goes by what can be seen: one has set
    up accelerate, and no loader of ours is reading. ``use_loader`` checks its batches itself.
    """
    if positions in (None, "position_ids") or "transformers.trainer" not in sys.modules:
        return False
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized() or _rng.current.provider is not None:
        return False
    warnings.warn(
        f"Packed calls its positions {positions!r}, but transformers' models read 'position_ids', "
        "and the Trainer drops the fields that a model does not name. The documents of a packed "
        "row would then attend to each other.\nPass positions='position_ids' to Packed, or "
        "positions=None if the documents may see each other.",
        stacklevel=3,
    )
    return True
