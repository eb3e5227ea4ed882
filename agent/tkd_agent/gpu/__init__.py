"""The GPU kernels that TKD writes itself, in OpenCL C. An engine supplies only a function's formula."""
