"""Compiles an ATen FX graph to a function, stage by stage: rewrite, partition, lower, build."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import fx

from fxfuser.core.options import Options
from fxfuser.core.passes import PassRunner, Snapshot
from fxfuser.core.torch_internals import tree_leaves
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.lowering.program import LoweredPlan, lower_plan
from fxfuser.lowering.rules import KernelRules
from fxfuser.partition import partition
from fxfuser.partition.plan import Plan
from fxfuser.rewrites.passes import rewritten
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.dispatch import Dispatcher
from fxfuser.runtime.executable import Executable

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    """One ATen graph, as each stage left it. `executable` runs it, and reports read the rest."""

    role: str
    """`inference`, `forward` or `backward`."""
    plan: Plan
    rules: KernelRules
    lowered: LoweredPlan
    executable: Executable
    options: Options
    snapshots: tuple[Snapshot, ...] = ()
    """The result of each pass, under the `dump` option."""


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
    module: fx.GraphModule, options: Options, frees_arguments: bool = False, passes: PassRunner | None = None
) -> tuple[Plan, KernelRules]:
    """Rewrites and partitions a copy of `module`'s graph. No kernel is generated."""
    passes = passes or PassRunner(options.disable)
    rules = kernel_rules(module, options.strict, options.disable, options.cpu != "pytorch")
    return partition(rewritten(module, passes), module, rules, options.skip_unused, frees_arguments, passes), rules


def compile_graph(
    module: fx.GraphModule, options: Options, role: str = "inference", is_guarded: bool = True
) -> CompiledGraph:
    """Runs all the stages. `is_guarded` says whether Dynamo guards the arguments, as it does except under DDP."""
    log.info("compiling the %s graph, of %d nodes", role, len(module.graph.nodes))
    if options.disable:
        log.info("disabled: %s", ", ".join(sorted(options.disable)))
    passes = pass_runner(options)
    plan, rules = plan_graph(module, options, frees_arguments=role == "backward", passes=passes)
    _log_plan(plan, rules)
    for node in (node for node in plan.graph.nodes if node.reason and node.name in rules.failed_ops):
        warn_once(FallbackWarning, f"fxfuser leaves {node.target} to PyTorch: {node.reason}")
    lowered = lower_plan(plan, rules.targets, is_guarded, passes)
    executable = Executable(lowered.program, options, Dispatcher(lowered.specializer.specialize))
    return CompiledGraph(role, plan, rules, lowered, executable, options, tuple(passes.snapshots or ()))


def _log_plan(plan: Plan, rules: KernelRules) -> None:
    for device, target in rules.targets.items():
        log.info("target for %s: %s", device, target)
    kinds = Counter(part.kind for part in plan.partitions)
    log.info("partitions: %d kernel, %d aten, %d meta", kinds["kernel"], kinds["aten"], kinds["meta"])
    for call in (part.nodes[0] for part in plan.partitions if part.kind == "aten"):
        log.info("%s (%s) is left to PyTorch: %s", call.name, call.target, call.reason)
