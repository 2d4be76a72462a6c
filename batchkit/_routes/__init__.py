"""The ways from a source to its batches. A loader takes one, which ``_choice.py`` picks."""

# The modules that other packages may import.
_OFFERS = "_choice _route"
