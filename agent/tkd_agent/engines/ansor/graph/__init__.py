"""Whole networks: from ONNX to a plan of kernels, and from the plan and the chosen programs to a library."""
