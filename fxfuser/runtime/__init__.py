"""Runs programs: kernels on the GPU or in the emulator, and the ATen calls between them."""
