"""Rows that are joined must agree on which class each label stands for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from batchkit._core._errors import SourceError

# For each field of labels, the class of each label.
Classes: TypeAlias = Mapping[str, Sequence[str]]

_TO_ALIGN = (
    "Give each Folder the same classes=, with all the names, or classes=[] for no labels. Renumber "
    "a Hugging Face dataset with align_labels_with_mapping, or drop the column."
)


def joined_classes(parts: Mapping[str, Classes], advice: str = _TO_ALIGN) -> Classes:
    """``parts`` are named for the message. One may lack the last classes of another."""
    longest: dict[str, tuple[str, Sequence[str]]] = {}
    for part, classes in parts.items():
        for field, names in classes.items():
            other, known = longest.setdefault(field, (part, names))
            for label, (one, two) in enumerate(zip(known, names)):
                if one != two:
                    raise SourceError(
                        f"The classes of {field!r} are numbered in two ways: {label} is {one!r} "
                        f"in {other}, but {two!r} in {part}.\n{advice}"
                    )
            if len(names) > len(known):
                longest[field] = part, names
    return {field: names for field, (_, names) in longest.items()}


def classes_in_features(features: Any, path: str = "") -> dict[str, Sequence[str]]:
    """Those of Hugging Face's ``ClassLabel``s at any depth, in the form that it stores."""
    if isinstance(features, list):
        features = {"feature": features[0]} if features else {}
    if not isinstance(features, dict):
        return {}
    if features.get("_type") == "ClassLabel":
        return {path: features.get("names") or []}
    found: dict[str, Sequence[str]] = {}
    for key, inner in features.items():
        below = path if key == "feature" and path else f"{path}.{key}".removeprefix(".")
        found |= classes_in_features(inner, below)
    return found


def classes_in_schema(schema: Any, columns: Sequence[str] | None) -> Classes:
    """Those that Hugging Face noted in an Arrow schema, for these columns or for all."""
    noted = (schema.metadata or {}).get(b"huggingface", b"")
    if b"ClassLabel" not in noted:
        return {}
    features = json.loads(noted)["info"]["features"]
    # Other tools keep the note when they drop a column.
    names = set(schema.names).intersection(schema.names if columns is None else columns)
    return classes_in_features({name: kind for name, kind in features.items() if name in names})
