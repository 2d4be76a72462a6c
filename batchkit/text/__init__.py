"""Text as ids, and the way back to its words."""

from ._blocks import blocks
from ._encode import Encode
from ._packed import Packed
from ._replace_unk import replace_unk
from ._tokens import Token, detokenize, tokenize
from ._vocab import Vocab

__all__ = ["Encode", "Packed", "Token", "Vocab", "blocks", "detokenize", "replace_unk", "tokenize"]

# The modules that other packages may import.
_OFFERS = "_arrays"
