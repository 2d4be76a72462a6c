"""A packed row's ``use_cache=False``, which must reach the model as one value for the batch.

batchkit's own batches see to that in ``backends/_packed_rows.py``. This is for other collators.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import numpy as np

from batchkit._core._errors import CollateError


class NoCache(np.ndarray[Any, np.dtype[np.bool_]]):
    """False, as an array with no axis. Stacking several gives one."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.stack:  # As transformers' default collator does.
            return np.array(False)
        return super().__array_function__(function, types, args, kwargs)

    def tolist(self) -> Any:
        return _Unpaddable()


class _Unpaddable:
    """False, but no tensor can be made of it. A tokenizer's ``pad`` tries that, and adds a mask."""

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (bool, _Unpaddable)) and not other

    def __repr__(self) -> str:
        return "False"

    def __len__(self) -> NoReturn:
        raise CollateError(
            "a collator that pads was given packed rows. It adds an attention_mask, beside which "
            "the model lets their documents attend to each other.\nThe rows need no padding, so "
            "give the Trainer data_collator=transformers.default_data_collator, and pack the "
            "labels too: field=['input_ids', 'labels']."
        )

    def __getitem__(self, at: int) -> NoReturn:
        self.__len__()


def no_cache() -> NoCache:
    # default_collate documents this table as the way to extend it.
    collate = sys.modules.get("torch.utils.data._utils.collate")
    if collate is not None:
        collate.default_collate_fn_map[NoCache] = _one_tensor
    return np.array(False).view(NoCache)


def _one_tensor(values: list[Any], **options: Any) -> Any:
    return sys.modules["torch"].tensor(False)
