"""From a network's kernels to its library: the memory plan, the generated C, and the assembly of a tuned network."""
