"""Running one task: reading its rows, the transforms, and then collating or packing."""

# The modules that other packages may import.
_OFFERS = "_block _packing _pipeline _task _whole_batch"
