"""What the adapters ask of the loader that they are given."""

from __future__ import annotations

from batchkit._core._errors import name_type
from batchkit._loader._handle import Handle
from batchkit._loader._loader import Loader


def handle_of(loader: object, who: str) -> Handle:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"{who} takes a bk.Loader, not a {name_type(type(loader))}.\n"
            "Wrap the source first: bk.Loader(source, batch_size)."
        )
    # Adapters open passes of their own, which would skip whatever a subclass does to a batch.
    if type(loader).__iter__ is not Loader.__iter__:
        raise TypeError(
            f"{who} cannot read a {type(loader).__name__}, which has an __iter__ of its own.\n"
            "Iterate it directly, or pass a plain bk.Loader with a transform or a collate_fn. "
            "bk.integrations.gluonts.Transform makes a transform of gluonts' transformations."
        )
    return Handle(loader)


def length_of(loader: Loader) -> int | None:
    """The steps of a whole epoch, if they can be known."""
    try:
        return len(loader)
    except TypeError:
        return None
