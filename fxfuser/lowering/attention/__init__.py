"""Generates the kernels of `flex_attention`, forward and backward."""
