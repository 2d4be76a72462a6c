"""Samples to numpy arrays, in memory that the caller provides."""

# The modules that other packages may import.
_OFFERS = """
    _arrays _casts _collation _columns _compiled _field _guard _hashing _kinds _numbers _rules
    _snapshot
"""
