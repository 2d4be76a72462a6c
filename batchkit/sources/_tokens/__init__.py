"""``Tokens``, and the files and sources that it cuts its rows from."""

from ._tokens import Tokens

__all__ = ["Tokens"]
