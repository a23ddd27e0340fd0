"""The kernel language: its types and primitives, what they compute, and the GPUs that it targets."""

from fxfuser.language import hopper  # Whoever reads `RULES` must find its primitives there too.

__all__ = ["hopper"]
