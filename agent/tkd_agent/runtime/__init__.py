"""The C runtime that ships inside every library, the tools that build it, and its Python binding.

Nothing here needs TVM, or any package but NumPy: the GPU check carries this folder to machines that have no other.
"""
