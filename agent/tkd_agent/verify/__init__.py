"""Checks a library against ONNX Runtime, times it beside other runtimes, and isolates an operator at fault."""
