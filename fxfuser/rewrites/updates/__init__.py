"""Undoes functionalization where it would copy a whole tensor to change a part.

The first three passes pick the ops, so that each kind can be disabled, and `update_in_place` rewrites them.
"""

from fxfuser.rewrites.updates.in_place import call_in_place, narrow_updates, scatter_in_place, update_in_place

__all__ = ["call_in_place", "narrow_updates", "scatter_in_place", "update_in_place"]
