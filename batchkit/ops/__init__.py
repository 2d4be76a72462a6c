"""Gradients across frameworks, and an operation that each of them can differentiate."""

from ._forget_mult import forget_mult
from ._vjp import vjp

__all__ = ["forget_mult", "vjp"]
