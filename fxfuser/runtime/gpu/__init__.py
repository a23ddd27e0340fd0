"""Compiles kernels with numba-cuda and launches them through the CUDA driver."""
