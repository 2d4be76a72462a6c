"""The memory that batches are written to, and the leases that decide when it is reused."""

# The modules that other packages may import.
_OFFERS = "_arena _lease _pins _private _shared _slots"
