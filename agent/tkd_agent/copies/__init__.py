"""Kernels that only move elements, such as concatenations, slices, transposes and nearest resizes, for CPUs.

TVM computes such a kernel one element at a time, with a branch and some divisions for each. Here the engine says
where each element comes from, `pattern` finds the runs in that, and `source` writes loops that copy whole runs.
"""
