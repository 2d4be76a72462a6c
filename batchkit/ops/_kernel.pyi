from ._steps import backward, forward

__all__ = ["backward", "forward"]
