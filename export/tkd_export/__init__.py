"""Turns a torch cost model into a checked ONNX bundle, and reads one back."""

from tkd_export.bundles import export_bundle, read_bundle, with_comparison

__all__ = ["export_bundle", "read_bundle", "with_comparison"]
