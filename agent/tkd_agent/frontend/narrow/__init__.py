"""Networks on narrow numbers, which are 8-bit integers and bfloat16. A product takes them a 32-bit word at a time."""
