"""The ops that kernels run on float8 tensors."""

from collections.abc import Iterable
from typing import Any

import torch

from fxfuser.language.dtypes import FROM_TORCH

# They only move or convert elements, and eager has each on every device. PyTorch runs any other, or refuses it.
_TAKE_FLOAT8 = """
    _to_copy convert_element_type clone lift_fresh_copy copy copy_ where
    full full_like new_full fill scalar_tensor zeros zeros_like new_zeros ones ones_like new_ones
    cat stack constant_pad_nd repeat slice_scatter select_scatter diagonal_scatter as_strided_scatter
    index _unsafe_index index_select embedding index_put_
"""


def refusal_of_float8(target: Any, dtypes: Iterable[torch.dtype]) -> str | None:
    """Why the op `target` cannot run in a kernel on tensors of `dtypes`, if one of those is the cause."""
    name, narrow = target.overloadpacket.__name__, [dtype for dtype in dtypes if FROM_TORCH[dtype].is_float8]
    if narrow and name not in _TAKE_FLOAT8.split():
        return "kernels only move and convert float8"
    if name == "index_put_" and torch.float8_e8m0fnu in narrow:
        return "eager has no such op for this type"
    return None
