"""The folder of ``Cached(path=)``. docs/formats.md describes its format."""

from ._build import open_or_build
from ._maker import KEY
from ._samples import FORMAT, INDEX, SAMPLES, StoredSamples

__all__ = ["FORMAT", "INDEX", "KEY", "SAMPLES", "StoredSamples", "open_or_build"]
