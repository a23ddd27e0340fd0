"""Sends a graph from Dynamo through AOTAutograd, and compiles each ATen graph that comes out."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import aot_module_simplified
from torch import fx

from fxfuser.compiler import CompiledGraph, compile_graph, pass_runner
from fxfuser.core.garbage import no_full_collections
from fxfuser.core.graph_text import graph_text, module_text
from fxfuser.core.options import Options
from fxfuser.core.subgraphs import graphs_of
from fxfuser.core.torch_internals import (
    backward_compiled_with_forward,
    backward_traced_without_autocast,
    boxed,
    collectives_have_effects,
    decline_saved_buffers,
    floats_stay_numbers,
    graphs_printed_only_for_logs,
    hidden_from_dynamo,
    is_autocast_on,
    is_compiling_ahead_of_time,
    is_ddp_subgraph,
    is_zero_tensor,
    saving_the_wrapper,
    updated_views_keep_their_place,
    when_dynamo_starts,
    without_torchs_cse,
    wrapper_work,
)
from fxfuser.core.warnings import recording_warnings
from fxfuser.decompositions import decompositions
from fxfuser.decompositions.scans import linear_cumprod_backward
from fxfuser.frontend.arguments import (
    mark_held_arguments,
    mark_rebuilt_results,
    save_before_set,
    saved_for_recomputing,
    updated_in_callers_mode,
)
from fxfuser.frontend.autocast import refuse_autocast_in_control_flow
from fxfuser.frontend.caching import store
from fxfuser.frontend.caching.shipping import Shipment
from fxfuser.frontend.compilation import Compilation, Wrapping
from fxfuser.frontend.draws import draws_have_effects, save_draws
from fxfuser.frontend.fallbacks import CannotCompile, Fallbacks, uses_a_gpu
from fxfuser.frontend.forward_ad import skip_frame_with_own_tangents
from fxfuser.frontend.list_arguments import flat, taking_lists, with_flat_arguments
from fxfuser.frontend.min_cut import split_joint_graph
from fxfuser.frontend.passes import DYNAMO_PASSES, INFERENCE_PASSES
from fxfuser.frontend.regions import trace_regions_once
from fxfuser.frontend.replay_planning import ReplayPlanner
from fxfuser.frontend.semi_structured import eager_without_a_backward
from fxfuser.frontend.shards import ShardLabels
from fxfuser.frontend.streams import skip_frame_with_streams
from fxfuser.frontend.subgraphs import other_subgraphs_stay_whole
from fxfuser.frontend.workarounds import updated_and_returned_as_views
from fxfuser.frontend.wrappers import Backward, as_backward, as_ddp_subgraph, has_complex
from fxfuser.inspection.dump import dumped
from fxfuser.runtime.cudagraphs.replay import Runner
from fxfuser.runtime.gpu.compile import cache, workers

log = logging.getLogger(__name__)

_NODES_WORTH_WORKERS = 64


def start_workers_early() -> None:
    """Has the workers start while Dynamo traces its first frame, if the caches are empty and so will not spare them."""

    @functools.cache
    def start_if_cold() -> None:
        with contextlib.suppress(OSError):
            if torch.cuda.is_initialized() and cache.is_empty() and store.is_empty():
                workers.start()

    when_dynamo_starts(start_if_cold)


def compile_module(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    runner: Callable[[CompiledGraph], Runner] | None = None,
    on_fallback: Callable[[str], None] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph from Dynamo, or leaves it to PyTorch and tells `on_fallback` why.

    A `runner` says how each ATen graph that comes of it is called. It needs their plans, so the cache is not used.
    """
    fallbacks = Fallbacks(module, options.strict, on_fallback)

    def compiler() -> Callable[..., Any]:
        if any(isinstance(x, list) for x in example_inputs):
            flat_module = with_flat_arguments(module, example_inputs)
            return taking_lists(compile_module(flat_module, flat(example_inputs), options, runner, on_fallback), module)
        skip_frame_with_streams(module, fallbacks)
        skip_frame_with_own_tangents(fallbacks)
        if options.cpu == "pytorch" and not uses_a_gpu(module):
            return fallbacks.by_choice("its tensors are on the CPU")
        refuse_autocast_in_control_flow(module)
        if any(map(is_zero_tensor, example_inputs)):  # Dynamo guards on this, but traces an ordinary tensor.
            raise CannotCompile("it takes one of autograd's zero tensors, which have no memory")
        shipment = Shipment(module) if is_compiling_ahead_of_time() else None
        entry = None if runner or shipment else store.entry_for(module, example_inputs, options)
        if entry and (cached := entry.load(fallbacks)):
            return cached
        compilation = Compilation(options, fallbacks)
        compilation.on_change = functools.partial(entry.save, compilation) if entry else None
        with eager_without_a_backward(module), recording_warnings(compilation.calling.warnings):
            run = _compile_with_aot(module, example_inputs, compilation, runner, bool(entry or shipment))
        if entry:
            entry.close_guards(compilation)
        return shipment.of(run, compilation) if shipment else run

    with no_full_collections():
        return fallbacks.compiled(compiler)


def _compile_with_aot(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compilation: Compilation,
    runner: Callable[[CompiledGraph], Runner] | None,
    will_be_saved: bool,
) -> Callable[..., Any]:
    """Splits a graph from Dynamo into ATen graphs, and compiles each into `compilation`."""
    options, fallbacks, calling = compilation.options, compilation.fallbacks, compilation.calling
    is_guarded = not is_ddp_subgraph()
    log.info("Dynamo's %s has %d nodes", "graph" if is_guarded else "DDP subgraph", len(module.graph.nodes))
    is_much_work = options.tunes or sum(len(part.graph.nodes) for part in graphs_of(module)) >= _NODES_WORTH_WORKERS
    if is_much_work and any(getattr(x, "is_cuda", False) for x in example_inputs):
        workers.start()
    calling.must_be_dense = updated_and_returned_as_views(module)
    passes = pass_runner(options)
    module.meta["options"] = options  # A pass takes only its graph.
    passes.record("dynamo", "input", module, module_text)
    passes.run("dynamo", DYNAMO_PASSES, module, module_text)
    inputs, why_wrapped = example_inputs, _why_wrapper_is_needed(options)
    recomputed_from: list[tuple[int, int]] = []
    planner, shards = ReplayPlanner(is_guarded), ShardLabels(module)
    table = decompositions(options.eager_random, options.disable)

    def finish_inference(aten_module: fx.GraphModule) -> None:
        shards.label(aten_module.graph)
        passes.run("inference", INFERENCE_PASSES, aten_module.graph, graph_text)

    trace_regions_once(module, passes, table, functools.partial(split_joint_graph, passes, shards), finish_inference)

    def split(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        save_before_set(joint.graph)
        if options.replays:
            save_draws(joint.graph)
        forward, backward = split_joint_graph(passes, shards, joint, *args, **kwargs)
        recomputed_from.extend(saved_for_recomputing(forward, backward, kwargs["num_fwd_outputs"]))
        mark_held_arguments(forward, backward, kwargs["num_fwd_outputs"])
        return forward, backward

    def compile_aten(role: str, aten_module: fx.GraphModule, wrapping: Wrapping) -> Runner:
        if role != "backward":
            calling.updated = updated_in_callers_mode(module, aten_module)
            mark_rebuilt_results(aten_module)
        graph = compile_graph(aten_module, options, role, is_guarded)
        run = dumped(runner(graph) if runner else graph.executable.run, graph, options, passes.snapshots or ())
        replay = planner.plan(graph, aten_module) if options.replays else None
        wrapping = wrapping._replace(has_complex=has_complex(aten_module), replay=replay)
        return compilation.add(wrapping, run, graph.executable, graph.lowered.specializer)

    @hidden_from_dynamo
    def compile_inference(aten_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        finish_inference(aten_module)
        run = compile_aten("inference", aten_module, Wrapping())
        calling.work = None if why_wrapped else wrapper_work(aten_module, inputs)
        if calling.work:
            log.info("calls skip AOTAutograd's wrapper")
        else:
            reason = why_wrapped or "it has work to do, as for aliases, tensor subclasses or custom ops"
            log.info("calls go through AOTAutograd's wrapper: %s", reason)
        return boxed(run)

    @hidden_from_dynamo
    def compile_forward(aten_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        decline_saved_buffers()
        return boxed(compile_aten("forward", aten_module, Wrapping(recomputed_from=recomputed_from)))

    @hidden_from_dynamo
    def compile_backward(aten_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
        backward = Backward.of(aten_module)

        def in_pytorch(run: Runner, reason: str) -> Runner:
            compilation.obstacle = f"its backward runs in PyTorch, as {reason}"
            return as_backward(run, backward, fallbacks)

        compiler = functools.partial(compile_aten, "backward", aten_module, Wrapping(backward=backward))
        return boxed(fallbacks.compiled_backward(compiler, aten_module, in_pytorch))

    def keep_wrapper(saved: bytes | Exception) -> None:
        if isinstance(saved, bytes):
            calling.wrapper = saved
        elif not calling.work:
            compilation.obstacle = f"torch cannot save its wrapper: {saved}"

    with (
        backward_compiled_with_forward(),  # It is planned while the forward's kernels compile.
        floats_stay_numbers(),
        without_torchs_cse(),
        graphs_printed_only_for_logs(),
        updated_views_keep_their_place(),
        collectives_have_effects(),
        backward_traced_without_autocast(),
        draws_have_effects(module),
        linear_cumprod_backward(options.disable),
        other_subgraphs_stay_whole(),
        saving_the_wrapper(keep_wrapper) if will_be_saved else contextlib.nullcontext(),
    ):
        wrapped = aot_module_simplified(
            module,
            example_inputs,
            fw_compiler=compile_forward,
            bw_compiler=compile_backward,
            inference_compiler=compile_inference,
            partition_fn=split,
            decompositions=table,
            keep_inference_input_mutations=True,
        )
    inputs = ()  # AOTAutograd keeps its compilers, which must not keep the first call's tensors.
    run = compilation.function(wrapped)
    return run if is_guarded else as_ddp_subgraph(run, wrapped)


def _why_wrapper_is_needed(options: Options) -> str | None:
    """Why no graph of this compilation may skip AOTAutograd's wrapper, if there is such a reason.

    Ask before AOTAutograd runs: it switches autocast off around its compilers, as its wrapper does around a call.
    """
    if "skip_autograd_wrapper" in options.disable:
        return "skip_autograd_wrapper is disabled"
    return "autocast is on" if is_autocast_on() else None
