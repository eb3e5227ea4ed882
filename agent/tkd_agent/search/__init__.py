"""Which tasks get the next trials, and which of their programs are worth measuring."""
