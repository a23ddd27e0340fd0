"""The schedule for matmuls whose weight is quantized or 2:4 sparse."""
