"""Running one task: reading its rows, the transforms, and then collating or packing."""

# The modules that other packages may import.
_OFFERS = "_block _lane _packing _pipeline _whole_batch"
