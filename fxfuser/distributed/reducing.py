"""Runs one tile reduction on real tensors: agrees with the other ranks, picks a way to reduce, and reduces."""

import dataclasses
import functools
import logging
import os
import socket
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fxfuser.core.layout import Layout
from fxfuser.core.options import Options, read_options
from fxfuser.core.torch_internals import hidden_from_dynamo, is_plain_memory, reinterpret
from fxfuser.core.warnings import FallbackWarning, warn_once
from fxfuser.distributed.arguments import BadArgument
from fxfuser.distributed.exchange import Exchange
from fxfuser.distributed.kernels import TileLaunch, tile_launches
from fxfuser.distributed.overlap import are_same, may_overlap
from fxfuser.distributed.packed import reduce_packed
from fxfuser.distributed.peer_plan import OWN_OUT, WORKSPACE, PeerPlan, Place, Task, plan_on_peers
from fxfuser.distributed.requests import Allocation, Request, Tile, agreed, encoded
from fxfuser.distributed.symmetric import SymmetricMemories

log = logging.getLogger(__name__)

HOST = socket.gethostname()
_REMEMBERED_CALLS = 512
_OPTION_VARIABLES = [f"FXFUSER_{name}" for name in ("STRICT", "CHECK_BOUNDS", "VERIFY", "DUMP", "DISABLE")]
_NO_TILE = Tile(Layout((0,), (1,)), None)

_Launches = list[tuple[Task, TileLaunch]]


class _GroupState:
    """What a process keeps for one group. It must not hold the group itself, or that would never be freed."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.members = tuple(dist.get_process_group_ranks(group))
        self.exchange = Exchange(group)
        self.memories = SymmetricMemories()


class _Decision(NamedTuple):
    """How to run a call: by `plan` and its launches, or packed if there is no plan."""

    has_symmetric_inputs: bool
    plan: PeerPlan | None = None
    reductions: _Launches = []  # noqa: RUF012
    copies: _Launches = []  # noqa: RUF012


_states: weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState] = weakref.WeakKeyDictionary()


def _state_of(group: dist.ProcessGroup) -> _GroupState:
    return _states.get(group) or _states.setdefault(group, _GroupState(group))


@hidden_from_dynamo
def refuse(bad: BadArgument, group: dist.ProcessGroup) -> NoReturn:
    """Raises the error for `bad`, after sending it to the other ranks so that they raise too."""
    state = _state_of(group)
    agreed(state.exchange(group, encoded(bad)), state.members)
    raise AssertionError("the ranks agreed on a bad argument")


@hidden_from_dynamo
def reduce_tiles(
    inputs: Sequence[Tensor], out: Any, roots: Sequence[int], group: dist.ProcessGroup, op: str, is_single: bool
) -> None:
    """Runs a tile reduction whose arguments have passed this rank's own checks."""
    state, rank, first = _state_of(group), dist.get_rank(), inputs[0]
    exchange = functools.partial(state.exchange, group)
    is_root = rank in roots
    if is_root and not is_plain_memory(out):  # Such as `z.conj().imag`: a kernel would store the wrong sign.
        plain = torch.empty_like(out)
        reduce_tiles(inputs, plain, roots, group, op, is_single)
        out.copy_(plain)
        return
    out_overlaps = is_root and any(
        not (root == rank and are_same(out, tile)) and may_overlap(out, tile)
        for tile, root in zip(inputs, roots, strict=True)
    )
    # A rank that is no root sends its `out` too: a helper needs that allocation to reach the root's.
    tensors = [*inputs, out] if type(out) in (Tensor, torch.nn.Parameter) else inputs
    tiles = _tiles(tensors, state.memories)
    if len(tensors) == len(inputs):
        tiles += (_NO_TILE,)
    request = Request(op, tuple(roots), str(first.dtype), first.device.type, is_single, HOST, out_overlaps, tiles)
    options = peer_kernel_options()
    decision = _decide(exchange(_encoded(request)), state.members, rank, first.dtype, first.device, options)
    with torch.no_grad():
        if plan := decision.plan:
            connections = {k: state.memories.connection(tensors[k], group, exchange) for k in plan.allocations}
            if all(connections.values()):
                _reduce_on_peers(decision, connections, inputs, out if is_root else None, group)
                return
        reduce_packed(inputs, out if is_root else None, roots, group, op)
    if decision.has_symmetric_inputs:
        reason = "they do not lie in the same symmetric allocations on all ranks"
        warn_once(FallbackWarning, f"fxfuser packs the tiles of a reduction: {reason}")


def _tiles(tensors: Sequence[Tensor], memories: SymmetricMemories) -> tuple[Tile, ...]:
    tiles: list[Tile] = []
    allocations: dict[Any, Allocation] = {}
    for position, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.is_nested:
            tiles.append(_NO_TILE)
            continue
        allocation = None
        if tensor.numel() and (number := memories.number_of(tensor)) is not None:
            storage = tensor.untyped_storage()
            allocation = allocations.setdefault(storage, Allocation(number, storage.nbytes(), position))
        tiles.append(Tile(Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset())), allocation))
    return tuple(tiles)


_encoded = functools.lru_cache(_REMEMBERED_CALLS)(encoded)


def peer_kernel_options() -> Options:
    """The options from the environment, in the default mode: tuning would keep the other ranks waiting."""
    return _options(*map(os.environ.get, _OPTION_VARIABLES))


@functools.cache
def _options(*variables: str | None) -> Options:
    """Reads the options once for each set of values of their `variables`."""
    return dataclasses.replace(read_options(), mode="default", cpu="emulator")


@functools.lru_cache(_REMEMBERED_CALLS)
def _decide(
    messages: Sequence[bytes],
    members: Sequence[int],
    rank: int,
    dtype: torch.dtype,
    device: torch.device,
    options: Options,
) -> _Decision:
    """Checks that all ranks' `messages` describe the same call, and plans and compiles this rank's part."""
    requests = agreed(messages, members)
    inputs = [tile for request in requests for tile in request.tiles[:-1]]
    if not any(tile.allocation for tile in inputs) or len({request.host for request in requests}) > 1:
        log.info("a tile reduction is packed: its inputs are not in symmetric memory on one host")
        return _Decision(False)
    roots = [members.index(root) for root in requests[0].roots]
    if (plan := plan_on_peers(requests, roots, members.index(rank), dtype.itemsize)) is None:
        log.info("a tile reduction is packed: its inputs are not in the same symmetric allocations on all ranks")
        return _Decision(True)

    def launches(tasks: Sequence[Task], op: str) -> _Launches:
        layouts = ([place.layout for place in (*task.sources, task.target)] for task in tasks)
        return [
            (task, launch)
            for task, its_layouts in zip(tasks, layouts, strict=True)
            for launch in tile_launches(its_layouts, op, dtype, device, options)
        ]

    log.info(
        "a tile reduction reads the peers' memory: rank %d reduces %d parts, and the workspace needs %d bytes",
        rank,
        len(plan.reductions),
        plan.workspace_bytes,
    )
    return _Decision(True, plan, launches(plan.reductions, requests[0].op), launches(plan.copies, "sum"))


def _reduce_on_peers(
    decision: _Decision,
    connections: Mapping[int, Any],
    inputs: Sequence[Tensor],
    out: Tensor | None,
    group: dist.ProcessGroup,
) -> None:
    """Launches the reductions between two barriers, and then the copies out of the workspace."""
    assert decision.plan is not None
    memories, first = _state_of(group).memories, inputs[0]
    workspace = memories.workspace(decision.plan.workspace_bytes, first.device, group)
    shared = {memory: each.buffers(first.dtype) for memory, each in {**connections, WORKSPACE: workspace}.items()}
    # This rank's tiles keep their own storages, from which `verify` learns that `out` is also an input.
    given = dict(enumerate(inputs))
    if out is not None:
        given[OWN_OUT] = out
        torch.autograd.graph.increment_version(out)

    def tensor_at(place: Place, layout: Layout) -> Tensor:
        if place.rank == group.rank() and place.memory in given:
            return given[place.memory].as_strided(*layout)  # type: ignore[arg-type]
        return reinterpret(shared[place.memory][place.rank], *layout)

    def run(launches: _Launches) -> None:
        for task, launch in launches:
            launch.run([*launch.numbers, *map(tensor_at, (*task.sources, task.target), launch.layouts)])

    memories.follow_last_call(first.device)
    workspace.barrier()
    try:
        run(decision.reductions)
    finally:  # An error in a kernel must not leave the other ranks waiting, or the barriers out of step.
        workspace.barrier()
    run(decision.copies)
