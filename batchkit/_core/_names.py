"""The names under which public classes are known."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Let a module's exported classes call it their own.

    Users' pickles name a class by its module, and private modules may move.
    """
    for value in map(namespace.get, namespace["__all__"]):
        if isinstance(value, type):
            value.__module__ = namespace["__name__"]
