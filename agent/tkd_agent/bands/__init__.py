"""Runs a chain of a CPU's kernels a band of rows at a time, so that what passes between them never leaves the cache.

No kernel is compiled for this. The runtime calls a few iterations of each kernel's own parallel loop. `footprint`
says what those iterations touch, and `chains` chooses the kernels and works out their bands.
"""
