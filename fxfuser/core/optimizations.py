"""The optimizations that the `disable` option can switch off.

To make a pass optional, add its name here, its row to docs/usage.md, and a case to test/frontend/test_disable.py.
`PassRunner` then skips it on request. An optimization that is not a pass looks for its name in `PassRunner.disabled`.
"""

# By stage.
OPTIMIZATIONS = {
    "densify_attention_masks": "Copies a mask whose layout would send attention to torch's unfused math path.",
    "see_through_detaches": "Lets the backward recompute a result that autograd would save.",
    "merge_duplicates": "Computes equal expressions once.",
    "pad_matmuls": "Pads a large 16-bit matmul with zeros, so that its rows are multiples of 16 bytes.",
    "mask_relus_by_their_operands": "After a norm, has a ReLU's backward test its recomputed operand, not its result.",
    "recompute_dense_weights": "Saves a sparse or quantized weight as stored, and expands it again in the backward.",
    "inline_fill_values": "Makes the 5 of `x[0] = 5` a constant in the kernel.",
    "split_reductions": "Reduces a channels-last group norm over each channel first, and then over each group.",
    "narrow_updates": "Writes back only the updated slice of an argument.",
    "scatter_in_place": "Runs scatters in our kernels, as updates in place.",
    "store_into_padding": "Has a kernel store a matmul's operand straight into its padded buffer.",
    "batch_foreach_ops": "Runs pointwise `foreach` ops in our kernels, a whole list to a launch.",
    "split_results": "Runs max pooling in our kernels, with a node for each of its two results.",
    "dequantize_prologue": "Runs matmuls with quantized or 2:4 sparse weights in our kernels.",
    "fuse_ops": "Puts several ops in one kernel. Without it, each op has its own.",
    "refine_partitions": "Improves the first grouping of ops, for fewer kernels and less memory traffic.",
    "overlap_collectives": "Moves independent work between a collective and its wait.",
    "reuse_in_place": "Lets a kernel write its result over an operand that nothing reads later.",
    "recycle_buffers": "Uses a dead buffer again for a later result of the same size.",
    "specialize_sizes": "At symbolic sizes, compiles specialized variants of a kernel beside the general one.",
    "skip_autograd_wrapper": "Calls an inference graph directly, without AOTAutograd's wrapper.",
}
