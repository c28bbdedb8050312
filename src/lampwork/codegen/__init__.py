"""LLVM text: scalar and vector maths, kernels, the driver and its support library."""
