"""The schedule for a dense 16-bit matmul with its epilogue, on sm_90's TMA and `wgmma`."""
