"""gluonts' transformations, loaders and estimators, with workers and any backend."""

from ._gluonts_transform import Transform

__all__ = ["Transform"]
