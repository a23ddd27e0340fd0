"""Compiles an ATen FX graph to a function, stage by stage: rewrite, partition, lower, build."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fxfuser.core.options import Options
from fxfuser.core.passes import PassRunner, Snapshot
from fxfuser.core.sizes import typical
from fxfuser.core.subgraphs import REGIONS, higher_order_name
from fxfuser.core.torch_internals import tree_leaves
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.decompositions import decompositions
from fxfuser.language.kernel import KernelBuildError
from fxfuser.lowering.attention.launch import LoweredAttention, lower_attention
from fxfuser.lowering.attention.op import is_generated
from fxfuser.lowering.control_flow import Body, bodies_of, calls_of_subgraphs, carried_count, steps_of
from fxfuser.lowering.launches import Specializer
from fxfuser.lowering.program import LoweredPlan, lower_plan, new_specializer
from fxfuser.lowering.rules import KernelRules
from fxfuser.partition import partition
from fxfuser.partition.graph import Node
from fxfuser.partition.plan import Plan
from fxfuser.rewrites.bodies import combining_pairs, shared_results, storing_slices, with_results
from fxfuser.rewrites.passes import rewritten
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.dispatch import Dispatcher
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.launcher import compile_ahead
from fxfuser.runtime.program import Step

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LoweredGraph:
    """An ATen graph or a subgraph, as each stage left it. Reports read this."""

    role: str
    """`inference`, `forward` or `backward`. For a subgraph, what it is to its caller, such as `true branch`."""
    plan: Plan
    rules: KernelRules
    lowered: LoweredPlan
    subgraphs: Mapping[Node, tuple["LoweredGraph", ...]]
    """Those that each region, branch or loop runs. All calls of a region share one."""
    attentions: Mapping[Node, LoweredAttention]
    """The kernel that runs in place of each call of attention."""
    snapshots: tuple[Snapshot, ...]
    """The result of each pass, under the `dump` option."""


@dataclass(frozen=True, eq=False)
class CompiledGraph(LoweredGraph):
    """A whole ATen graph. `executable` runs it, with its subgraphs."""

    executable: Executable
    options: Options


def pass_runner(options: Options) -> PassRunner:
    """A runner that skips what `options` disable, and keeps snapshots only if they will be dumped."""
    # Attention's fused kernels draw other dropout masks than its math path.
    disabled = options.disable | ({"densify_attention_masks"} if options.eager_random else set())
    return PassRunner(disabled, [] if options.dump else None)


def kernel_rules(
    module: fx.GraphModule, strict: bool = True, disabled: Collection[str] = (), emulates: bool = True
) -> KernelRules:
    """The partitioner's rules for the GPUs that `module` uses, or if it uses none and `emulates`, for the emulator.

    Beside a GPU, CPU tensors are PyTorch's job: the emulator would only slow them down.
    """
    values = [node.meta.get("val") for node in module.graph.nodes]
    gpus = dict.fromkeys(value.device for value in tree_leaves(values) if getattr(value, "is_cuda", False))
    devices = [*gpus] or ([torch.device("cpu")] if emulates else [])
    return KernelRules({device: target_of(device) for device in devices}, strict, disabled)


def plan_graph(
    module: fx.GraphModule,
    options: Options,
    frees_arguments: bool = False,
    passes: PassRunner | None = None,
    caller: KernelRules | None = None,
) -> tuple[Plan, KernelRules]:
    """Rewrites and partitions a copy of `module`'s graph. No kernel is generated.

    A subgraph is planned for the devices of its `caller`, since on its own it may show none of them.
    """
    passes = passes or PassRunner(options.disable)
    rules = kernel_rules(module, options.strict, options.disable, options.cpu != "pytorch")
    if caller:
        rules.targets = caller.targets
        rules.answers = caller.answers
    return partition(rewritten(module, passes), module, rules, options.skip_unused, frees_arguments, passes), rules


def compile_graph(
    module: fx.GraphModule, options: Options, role: str = "inference", is_guarded: bool = True
) -> CompiledGraph:
    """Runs all the stages. `is_guarded` says whether Dynamo guards the arguments, as it does except under DDP."""
    if options.disable:
        log.info("disabled: %s", ", ".join(sorted(options.disable)))
    specializer = new_specializer(options.disable)
    dispatcher = Dispatcher(specializer.specialize)
    specializer.on_launch = lambda launch: compile_ahead([launch], options, dispatcher)
    graph = _Compilation(options, specializer).lower(module, role, is_guarded)
    executable = Executable(graph.lowered.program, options, dispatcher)
    return CompiledGraph(**vars(graph), executable=executable, options=options)


class _Compilation:
    """Lowers a graph and its subgraphs."""

    def __init__(self, options: Options, specializer: Specializer) -> None:
        self._options, self._specializer = options, specializer
        self._subgraphs: dict[Hashable, LoweredGraph] = {}

    def lower(
        self, module: fx.GraphModule, role: str, is_guarded: bool, caller: KernelRules | None = None
    ) -> LoweredGraph:
        log.info("compiling the %s graph, of %d nodes", role, len(module.graph.nodes))
        passes, frees_arguments = pass_runner(self._options), role == "backward" or caller is not None
        plan, rules = plan_graph(module, self._options, frees_arguments, passes, caller)
        _log_plan(plan, rules)
        for node in (node for node in plan.graph.nodes if node.reason and node.name in rules.failed_ops):
            warn_once(FallbackWarning, f"fxfuser leaves {node.target} to PyTorch: {node.reason}")
        subgraphs, steps, calls = {}, dict[Node, Sequence[Step]](), calls_of_subgraphs(plan.graph)
        given = _results_given(calls)
        for call, results in calls.items():
            subgraphs[call] = tuple(self._subgraph(body, call, given[call], rules) for body in bodies_of(call))
            steps[call] = steps_of(call, results, [subgraph.lowered.program for subgraph in subgraphs[call]])
        attentions = self._attentions(plan, rules)
        for call, each in attentions.items():
            steps |= {call: each.steps, **{result: [] for result in each.written if result is not call}}
        lowered = lower_plan(plan, rules.targets, is_guarded, passes, self._specializer, steps)
        return LoweredGraph(role, plan, rules, lowered, subgraphs, attentions, tuple(passes.snapshots or ()))

    def _attentions(self, plan: Plan, rules: KernelRules) -> dict[Node, LoweredAttention]:
        """Lowers the calls of attention's kernels. One that fails stays a call, which runs in PyTorch."""
        found = {}
        for call in (node for node in plan.graph.nodes if is_generated(node.target)):
            if target := rules.targets.get(call.args[0].tensor.device):
                try:
                    found[call] = lower_attention(call, plan.graph, target)
                except Exception as error:
                    if self._options.strict:
                        raise KernelBuildError(f"fxfuser could not generate {call.name}: {error}") from error
                    log.info("%s could not be lowered", call.name, exc_info=True)
                    warn_once(FallbackWarning, f"fxfuser runs {call.target} in PyTorch, and stores its scores: {error}")
        return found

    def _subgraph(self, body: Body, call: Node, used: Collection[int], caller: KernelRules) -> LoweredGraph:
        """Lowers a subgraph of `call`, once for each set of `used` results. It computes no others."""
        name = higher_order_name(call.target)
        key = (body.module, frozenset(used))
        if key not in self._subgraphs:
            if name == "associative_scan":
                length = typical(call.args[1][0].layout.sizes[0])
                module = combining_pairs(
                    body.module, length, decompositions(self._options.eager_random, self._options.disable)
                )
            elif name in ("scan", "map_impl"):
                module = storing_slices(body.module, carried_count(call), used)
            else:
                module = with_results(body.module, used if name in ("cond", *REGIONS) else None)
            self._subgraphs[key] = self.lower(module, body.role, False, caller)
        return self._subgraphs[key]


def _results_given(calls: Mapping[Node, Collection[int]]) -> dict[Node, Collection[int]]:
    """The positions of the results that each call computes. A region's may be more than it uses, to share a graph."""
    by_body: dict[fx.GraphModule, list[Node]] = defaultdict(list)
    for call in (call for call in calls if higher_order_name(call.target) in REGIONS):
        by_body[bodies_of(call)[0].module].append(call)
    given = dict(calls)
    for body, group in by_body.items():
        given.update(zip(group, shared_results(body, [calls[call] for call in group]), strict=True))
    return given


def _log_plan(plan: Plan, rules: KernelRules) -> None:
    for device, target in rules.targets.items():
        log.info("target for %s: %s", device, target)
    kinds = Counter(part.kind for part in plan.partitions)
    log.info("partitions: %d kernel, %d aten, %d meta", kinds["kernel"], kinds["aten"], kinds["meta"])
    compiled = {*calls_of_subgraphs(plan.graph), *(n for n in plan.graph.nodes if is_generated(n.target))}
    for call in (part.nodes[0] for part in plan.partitions if part.kind == "aten" and part.nodes[0] not in compiled):
        log.info("%s (%s) is left to PyTorch: %s", call.name, call.target, plan.why_called(call))
