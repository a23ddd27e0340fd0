"""Keeps updates in place right in a trace that holds both the forward and the backward."""

from collections.abc import Callable, Sequence

from fxfuser.thunder.claiming import Claim
from fxfuser.thunder.fragment import distinct

from thunder.core import prims
from thunder.core.proxies import Proxy, variableify
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx


def start_of_backward(bsyms: Sequence[BoundSymbol]) -> int:
    return next((k for k, bsym in enumerate(bsyms) if bsym.sym.id is prims.PrimIDs.GET_GRAD), len(bsyms) - 1)


def save_what_is_overwritten(trace: TraceCtx, claim_of: Callable[[BoundSymbol], Claim | None]) -> list[BoundSymbol]:
    """Has the backward read a copy of each tensor that the forward goes on to update, and returns those copies.

    Thunder would save the tensor itself, and give a wrong gradient for `y.mul_(z)`.
    """
    start = start_of_backward(trace.bound_symbols)
    forward, backward, end = trace.bound_symbols[:start], trace.bound_symbols[start:-1], trace.bound_symbols[-1]
    readers = [bsym for bsym in backward if bsym.sym.id is not prims.PrimIDs.GET_GRAD]
    saved = {proxy.name for bsym in readers for proxy in bsym.flat_proxy_args}
    aliases: dict[str, list[Proxy]] = {}
    rewritten, copies, replacements = [], [], {}
    for bsym in forward:
        claim, operands = claim_of(bsym), distinct(bsym.flat_proxy_args)
        for proxy in (alias for k in (claim.updated if claim else ()) for alias in aliases.get(operands[k].name, ())):
            if proxy.name in saved and variableify(proxy) not in replacements:
                with tracectx(trace):
                    replacements[variableify(proxy)] = copy = prims.clone.meta(proxy)
                copies.append(prims.clone.bind(proxy, output=copy))
                rewritten.append(copies[-1])
        rewritten.append(bsym)
        for k, result in enumerate(bsym.flat_proxy_outs):
            viewed = claim.viewed[k] if claim else None
            aliases[result.name] = [] if viewed is None else aliases.setdefault(operands[viewed].name, [])
            aliases[result.name].append(result)
    reader_ids = set(map(id, readers))
    rewritten += [bsym.from_bsym_swap_proxies(replacements) if id(bsym) in reader_ids else bsym for bsym in backward]
    trace.bound_symbols = [*rewritten, end]
    return copies


def keep_updates_in_forward(bsyms: Sequence[BoundSymbol], updates: Callable[[BoundSymbol], bool]) -> list[BoundSymbol]:
    """Thunder moves a region that the results do not need to the backward. If it `updates`, it is taken apart."""
    returned = bsyms[-1].args[0] if bsyms[-1].args else None
    if not (isinstance(returned, dict) and "fw_flat_out" in returned):
        return list(bsyms)
    leaves = tree_iter((returned["fw_flat_out"], returned["flat_args"]))
    needed = {leaf.name for leaf in leaves if isinstance(leaf, Proxy)}
    start = start_of_backward(bsyms)
    kept = list(reversed(bsyms[start:]))
    for bsym in reversed(bsyms[:start]):
        if any(proxy.name in needed for proxy in bsym.flat_proxy_outs):
            needed.update(proxy.name for proxy in bsym.flat_proxy_args)
        elif updates(bsym):
            kept += reversed(bsym.subsymbols)
            continue
        kept.append(bsym)
    return kept[::-1]
