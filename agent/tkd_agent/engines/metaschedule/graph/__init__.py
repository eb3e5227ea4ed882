"""Whole networks: from ONNX through Relax to a plan of kernels, and from the plan to a library."""
