"""A GPU's search spaces."""
