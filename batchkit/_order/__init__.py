"""The order of the rows, and how it is dealt to ranks."""

# The modules that other packages may import.
_OFFERS = """
    _agreement _board _by_file _by_length _cache_needs _file_shuffle _finding _once _orders
    _position _sampler _shard _shares _split _twin
"""
