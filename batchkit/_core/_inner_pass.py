"""A loader's pass, with its workers and crash handling, for the layers below the loader.

``batchkit`` itself provides it, so that no source imports the loader that reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

on_workers: Callable[..., Iterator[Any]]  # Takes a dataset, the workers and a loader's options.
