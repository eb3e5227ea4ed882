"""Builds on the host's builders: the board's side, the builder's, and the calls that pass between them."""
