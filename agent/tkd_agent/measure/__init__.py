"""Timing kernels through the runtime, with no TVM."""
