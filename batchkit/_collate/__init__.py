"""Samples to numpy arrays, in memory that the caller provides."""
