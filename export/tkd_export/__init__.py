"""A torch cost model as a checked ONNX bundle, and the way back."""

from tkd_export.bundles import export_bundle, read_bundle, with_comparison

__all__ = ["export_bundle", "read_bundle", "with_comparison"]
