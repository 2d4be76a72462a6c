"""Text as ids, and the way back to its words."""

from ._tokens import Token, detokenize, tokenize
from ._vocab import Vocab

__all__ = ["Token", "Vocab", "detokenize", "tokenize"]
