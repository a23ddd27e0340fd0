"""Computes a loss over a linear layer's logits a few tokens at a time, so that they are never all in memory.

`logits.py` finds the ops that work on each token's logits alone. `loop.py` writes those ops again for each chunk.
"""
