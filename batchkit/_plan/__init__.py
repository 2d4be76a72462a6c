"""Which rows form which step."""

# The modules that other packages may import.
_OFFERS = "_block_plan _lane_plan _plan _told"
