"""What differs on a CUDA device: its limits, its known-good kernels, and how a kernel is timed."""
