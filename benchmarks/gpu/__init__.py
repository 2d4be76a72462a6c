"""Keeping a GPU fed: batches onto the device, with real models' steps and the cores that it takes.

`--device cpu --tiny` runs every job at a size that only shows that it works.
"""
