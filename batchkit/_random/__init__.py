"""All that decides a draw or an order. Saved states pin it, so its results never change."""

# The modules that other packages may import.
_OFFERS = "_global _held _held_search _mixing _permutation _rng _row_checksum _turns"
