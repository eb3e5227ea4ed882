"""The user's ONNX model, its shapes and its input data, before any engine sees them."""
