"""The names of files and folders that stand for a split, such as ``train`` or ``val2017``."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?|h[eo]ld[_-]?out)"
    r"(?=(set|data)?(?![a-z]))",
    re.IGNORECASE,
)
# A folder or a file that is called nothing else, apart from its number and extension.
_ALONE = re.compile(rf"(^|/){_WORD.pattern}([\d_-]|of|set)*([./]|$)", re.IGNORECASE)


def split_of(name: str) -> str:
    """The first word for a split in a path, as it is spelled there, or ""."""
    found = _WORD.search(name)
    return found[0] if found else ""


def is_training(split: str) -> bool:
    return split.lower().startswith("train")


def splits_among(names: list[str]) -> dict[str, list[str]]:
    """The files of each split, that for training first. It is empty if they are all of one.

    Topics such as ``dev_docs`` and ``unit_test`` are no splits, unless a ``train`` is beside them.
    """
    # A folder that all are in, such as training_data, tells none apart.
    folders = [set(folder.split("/")) for folder in set(map(os.path.dirname, names))]
    shared = set.intersection(*folders) if folders else set()
    found: dict[str, list[str]] = {}
    held_out = []
    for name in names:
        own = "/".join(part for part in name.split("/") if part not in shared)
        found.setdefault(split := split_of(own).lower(), []).append(name)
        if split and not is_training(split):
            held_out.append(own)
    is_sure = any(map(is_training, found)) or any(map(_ALONE.search, held_out))
    if len(found) < 2 or not held_out or not is_sure:
        return {}
    return dict(sorted(found.items(), key=lambda pair: (not is_training(pair[0]), pair[0])))


def training_names(name: str) -> list[str]:
    """What the folder for training may be called, beside a folder such as ``seg_test``."""
    if not (split := split_of(name)) or is_training(split):
        return []
    words = "train", "training", "Train", "Training", "TRAIN"
    return [_WORD.sub(word, name, count=1) for word in words]


def split_folders(names: Iterable[str]) -> list[str]:
    """Those of some sibling folders that differ only in their splits, that for training first.

    One class may well be called ``train``, and another ``test tube``.
    """
    alike: dict[str, list[str]] = {}
    for name in filter(split_of, names):
        alike.setdefault(_WORD.sub("/", name, count=1).rstrip("0123456789"), []).append(name)
    for some in alike.values():
        if len({split_of(name).lower() for name in some}) > 1:
            return sorted(some, key=lambda name: not is_training(split_of(name)))
    return []
