"""The board's side of TKD: search, measuring and compiling. It never imports torch."""
