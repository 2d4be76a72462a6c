"""Which rows form which step."""

# The modules that other packages may import.
_OFFERS = """
    _agreement _block_plan _board _by_file _by_length _cache_needs _lane_plan _once _orders
    _permutation _plan _position _sampler _shard _split _task _told _twin
"""
