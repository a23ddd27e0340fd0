"""The optimizations that the `disable` option can switch off.

To make a pass optional, add its name here, its row to docs/usage.md, and a case to test/frontend/test_disable.py.
`PassRunner` then skips it on request. An optimization that is not a pass looks for its name in `PassRunner.disabled`.
"""

# By stage.
OPTIMIZATIONS = {
    "fuse_attention": "Runs attention that is written as matmuls and a softmax in one fused kernel.",
    "simplify_sdpa_calls": "Drops the masks and the copies of keys that a call of SDPA does not need.",
    "decode_attention": "Runs attention for up to 16 queries in a kernel of ours that splits the keys over the GPU.",
    "densify_attention_masks": "Copies a mask whose layout would send attention to torch's unfused math path.",
    "resample_by_axis": "Interpolates along one axis at a time, so that the backward is a gather and not a scatter.",
    "complex_as_real": "Runs complex arithmetic in our kernels, as ops on real and imaginary parts.",
    "linear_cumprod_backward": "Computes the gradient of `cumprod` with four scans, and not one for each element.",
    "trace_regions_once": "Compiles a repeated nested region once, and calls it. Without it, each call is inlined.",
    "see_through_detaches": "Lets the backward recompute a result that autograd would save.",
    "cancel_complex_views": "Drops a conjugate of a conjugate, and a real view of a complex view, so that ops fuse.",
    "merge_duplicates": "Computes equal expressions once.",
    "narrow_pool_indices": "Has max pooling save a byte for each window, in place of its input and int64 indices.",
    "choose_layouts": "Runs convolutions channels-last, and lays inner tensors out to be transposed least.",
    "split_convolution_biases": "Fuses a convolution's bias, and its gradient, with the ops beside them.",
    "pad_matmuls": "Pads a large 16-bit matmul with zeros, so that its rows are multiples of 16 bytes.",
    "mask_relus_by_their_operands": "After a norm, has a ReLU's backward test its recomputed operand, not its result.",
    "chunk_losses": "Computes a loss over a linear layer's large logits in chunks of tokens.",
    "recompute_dense_weights": "Saves a sparse or quantized weight as stored, and expands it again in the backward.",
    "recompute_lookups": "Has the backward look rows up again, where saving them would take much more memory.",
    "inline_fill_values": "Makes the 5 of `x[0] = 5` a constant in the kernel.",
    "split_reductions": "Reduces a channels-last group norm over each channel first, and then over each group.",
    "generate_attention": "Runs `flex_attention` in our kernels, with no tensor of the scores' size.",
    "narrow_updates": "Writes only the updated slices of an argument, or of a large inner tensor.",
    "scatter_in_place": "Runs scatters in our kernels, as updates in place.",
    "call_in_place": "Has custom ops and Triton kernels update their arguments, and not copies of them.",
    "store_into_padding": "Has a kernel store a matmul's operand straight into its padded buffer.",
    "batch_foreach_ops": "Runs pointwise `foreach` ops in our kernels, a whole list to a launch.",
    "split_results": "Runs max pooling and `embedding_bag` in our kernels, with a node for each result.",
    "dequantize_prologue": "Runs matmuls with quantized or 2:4 sparse weights in our kernels.",
    "few_row_matmuls": "Runs matmuls of up to 16 rows by a dense weight in our kernels.",
    "estimate_time": "Cuts a kernel in two where those are estimated to be faster.",
    "fuse_ops": "Puts several ops in one kernel. Without it, each op has its own.",
    "refine_partitions": "Improves the first grouping of ops, for fewer kernels and less memory traffic.",
    "delay_side_work": "Makes a weight's cast or copy in the last kernel before its reader, not in the first.",
    "overlap_collectives": "Moves independent work between a collective and its wait.",
    "fuse_epilogues": "On sm_90, runs a 16-bit matmul and the ops that follow it in one kernel.",
    "reuse_in_place": "Lets a kernel write its result over an operand that nothing reads later.",
    "recycle_buffers": "Uses a dead buffer again for a later result of the same size.",
    "specialize_sizes": "At symbolic sizes, compiles specialized variants of a kernel beside the general one.",
    "skip_autograd_wrapper": "Calls an inference graph directly, without AOTAutograd's wrapper.",
}
