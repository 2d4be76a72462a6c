"""Which classes the subfolders of a ``Folder`` stand for."""

from __future__ import annotations

import os
from collections.abc import Iterable

from batchkit._core._errors import SourceError, Unavailable
from batchkit._files import Listing, is_notes, listed, split_folders, training_names

_DESCRIBING = frozenset(
    {".csv", ".tsv", ".json", ".jsonl", ".txt", ".md", ".yaml", ".yml", ".py", ".sh", ".ipynb"}
    | {".zip", ".tar", ".gz", ".tgz", ".xlsx", ".mat"}
)
_FEW = 16


def checked_classes(classes: Iterable[str]) -> list[str]:
    is_list = isinstance(classes, Iterable) and not isinstance(classes, (str, set, frozenset))
    names = list(classes) if is_list else []
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"classes must be a list of names, as in ['cat', 'dog'], not {classes!r:.80}."
        )
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"classes must name each class once, but has {twice!r} again.")
    return list(map(str, names))


def labelled(
    listing: Listing, names: list[str], given: list[str] | None
) -> tuple[list[str], list[str], list[str]]:
    """Those of ``names`` that are rows, their classes, and the folder's own subfolders."""
    inside = [name for name in names if "/" in name]
    if given == [] or not (inside or given):
        return names, [], []
    used = list(dict.fromkeys(name.partition("/")[0] for name in inside))
    if given is None and (splits := split_folders(used)):
        raise SourceError(
            f"{listing.root!r} holds several splits: {listed(splits)}.\nChoose one, as with "
            f"{f'{listing.root}/{splits[0]}'!r}. If they are classes, name them in classes=."
        )
    _refuse_loose(listing.root, [name for name in names if "/" not in name], inside)
    own = [name[:-1] for name in listing.names if name.find("/") == len(name) - 1]
    if given is None:
        return inside, _of_training(listing, used) or own, own
    if unknown := sorted(set(used) - set(given)):
        raise SourceError(
            f"{listing.root!r} has files in subfolders that classes does not name: "
            f"{listed(unknown)}.\nAdd them to classes, or leave their files out with pattern=."
        )
    return inside, given, own


def _refuse_loose(root: str, loose: list[str], inside: list[str]) -> None:
    """Beside the subfolders, only notes and a few files such as labels.csv are left out."""
    others = [name for name in loose if not is_notes(name)]
    are_few = 0 < len(others) <= min(len(inside), _FEW)
    kinds = _DESCRIBING - set(map(_extension, inside)) if are_few else set()
    rows = [name for name in others if _extension(name) not in kinds]
    if rows or not inside:
        raise SourceError(
            f"{root!r} holds files that no subfolder labels: {listed(rows or loose)}.\n"
            "To read all files without labels, pass classes=[]."
            + (" To read only those in subfolders, pass pattern='*/*'." if inside else "")
        )


def _extension(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _of_training(listing: Listing, used: list[str]) -> list[str]:
    """The classes of the split for training, if this is another split of the same classes."""
    for sibling in training_names(listing.name):
        try:
            classes = listing.subfolders_of(sibling)
        except Unavailable as error:
            raise Unavailable(
                f"{error}\n{listing.root!r} would take its classes from there. To do without that "
                "folder, name them in classes=."
            ) from None
        unknown = sorted(set(used) - set(classes))
        # Where none is known, the splits have classes of their own, as for few-shot learning.
        if 0 < len(unknown) < len(used):
            raise SourceError(
                f"{listing.root!r} has classes that the folder {sibling!r} beside it lacks: "
                f"{listed(unknown)}.\nGive both sources the same classes=, with all the names."
            )
        if not unknown:
            return classes
    return []
