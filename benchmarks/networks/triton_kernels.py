"""A kernel as a user would write it in Triton."""

import triton
import triton.language as tl


@triton.jit
def store_row(cache, slot, row, width, block: tl.constexpr):
    columns = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(cache + tl.load(slot) * width + columns, tl.load(row + columns))
