"""Tasks and their programs in no engine's terms, and the readers of each engine's own."""
