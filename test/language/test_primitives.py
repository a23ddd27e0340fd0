"""Each primitive gives the same results on a GPU and in the emulator."""

import ast
import functools
import itertools

import pytest
import torch

from fxfuser.language import hopper
from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import Kernel, Parameter
from fxfuser.language.primitives import (
    COMBINERS,
    COMPARISONS,
    ELEMENTWISE,
    MATH,
    OPERATORS,
    RULES,
    Number,
    PointerType,
    TableType,
)
from fxfuser.runtime.building import build
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.emulator import EmulatedKernel
from fxfuser.runtime.gpu.compile.cubins import compile_cubin
from fxfuser.runtime.gpu.driver import LoadedKernel

from support import edge_values, handwritten, replica

SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "neg": "-", "invert": "~"},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
# CUDA documents errors of up to 5 units in the last place for its math functions, and NumPy up to 4.
# The fast ones also lose what rounding their exponent loses. All other primitives must agree exactly.
ULPS = {
    **dict.fromkeys({*MATH, "atan2", "power", "logaddexp"} - {"sqrt", "floor", "ceil", "trunc", "rint"}, 9),
    "fast_sigmoid": 64,
    "fast_exp": 64,
    "fast_exp2": 4,
}
ULPS["fma"] = 1  # The emulator rounds twice.


def values(dtype, count):
    """Every pair of edge values, as two tensors, and then random ones."""
    if dtype.is_float8:
        return [torch.randperm(count).to(torch.uint8).view(dtype.torch) for _ in range(2)]
    plain = DType[f"i{dtype.bits}"] if dtype.kind == "uint" else dtype
    edges = edge_values(plain.torch)
    pairs = edges.repeat_interleave(len(edges)), edges.repeat(len(edges))
    noise = torch.randn(2, count, dtype=torch.float64) * (3 if dtype.is_float else 40)
    noise = noise > 0 if dtype is DType.boolean else noise.to(plain.torch)
    return [torch.cat([pair, rest])[:count].view(dtype.torch) for pair, rest in zip(pairs, noise, strict=True)]


def blank(dtype, count):
    return torch.zeros(count * dtype.itemsize, dtype=torch.uint8).view(dtype.torch)


def elementwise(dtype):
    a, b = values(dtype, 2048)
    lines = ["i = block * 256 + thread * 2", "a = load(first, i, 2)", "b = load(second, i, 2)"]
    results = {}
    for name, (arity, kinds) in ELEMENTWISE.items():
        if dtype.kind in kinds:
            result = DType.boolean if name in COMPARISONS else dtype
            if name in SIGNS:
                results[name] = (f"a {SIGNS[name]} b" if arity == 2 else f"{SIGNS[name]}a", result)
            else:
                results[name] = (f"{name}({', '.join('aba'[:arity])})", result)
    results.update({f"to_{target}": (f"{target}(a)", target) for target in DType})
    results["where"] = ("where(f32(a) < 1, a, b)" if dtype.is_float8 else "where(a < b, a, b)", dtype)
    if dtype is not DType.boolean and not dtype.is_float8:
        results["literals"] = ("(3 - a) * 0.1" if dtype.is_float else "(3 - a) * -7", dtype)
        results["bitcast"] = (f'bitcast(a, "{dtype.unsigned}")', dtype.unsigned)
    lines += [f"store(out_{name}, i, {expression}, 2)" for name, (expression, _) in results.items()]
    outputs = {f"out_{name}": blank(result, 2048) for name, (_, result) in results.items()}
    return handwritten("\n".join(lines), threads=128, blocks=8, first=a, second=b, **outputs)


def accesses(dtype):
    lines, outputs = [], {}
    for width in (1, 2, 4, 8, 16):
        outputs |= {f"out_{kind}_{width}": blank(dtype, 1025)[kind == "loose" :] for kind in ("whole", "cut", "loose")}
        lines += [
            f"i{width} = (unroll(2) * 32 + thread) * {width}",
            f"store(out_whole_{width}, i{width}, load(data, i{width}, {width}, thread % 3 != 0), {width}, thread != 7)",
            f"each{width} = i{width} + vector({width})",
            f"cut{width} = load(data, i{width}, {width}, each{width} % 37 > 2)",
            f"store(out_cut_{width}, i{width}, cut{width}, {width}, each{width} % 41 != 5)",
            f"store(out_loose_{width}, i{width}, load(loose, i{width}, {width}), {width})",
        ]
        if width * dtype.itemsize >= 4:
            outputs[f"out_window_{width}"] = blank(dtype, 1024)
            halves = f"load(data, i{width}, {width}), load(loose, i{width}, {width})"
            lines.append(f"store(out_window_{width}, i{width}, window({halves}, thread), {width})")
    lines += [
        f'table = shared("{dtype}", 256)',
        "store(table, thread * 8, load(data, 1000 - thread * 3 - vector(8) * 2), 8)",
        "barrier()",
        "store(out_shared, thread * 8, load(table, (31 - thread) * 8, 8), 8)",
        "prefetch(data, thread * 64 + unroll(2), thread < 16)",
        "picked = pick(load(data, thread * 4 + unroll(2) * 128, 4), load(loose, thread), 4, 0, 0, 3)",
        "store(out_picked, thread * 4 + unroll(2) * 128, picked, 4)",
        "store(out_spread, thread * 4 + unroll(2) * 128, spread(load(data, thread), 2, 4), 4)",
    ]
    data, other = values(dtype, 1025)
    outputs |= {f"out_{name}": blank(dtype, 256) for name in ("shared", "spread", "picked")}
    return handwritten("\n".join(lines), data=other, loose=data[1:], **outputs)


def collectives(dtype):
    lines, outputs = ["i = block * 512 + unroll(2) * 256 + thread * 4", "x = load(data, i, 4)"], {}
    results = {}
    for kind in COMBINERS if dtype is not DType.boolean else ("max", "min"):
        results |= {
            f"{kind}_unrolled": f'reduce_unrolled("{kind}", x)',
            f"{kind}_vector": f'reduce_vector("{kind}", x)',
            f"{kind}_windows": f'reduce_windows("{kind}", load(data, thread * 4 + unroll(5) * 64, 4), 3, 2)',
        }
        results |= {f"{kind}_warp": f'warp_reduce("{kind}", x, 32)', f"{kind}_apart": f'warp_reduce("{kind}", x, 4, 4)'}
    for kind, step in [("max", 1), ("min", -1)] if dtype is DType.boolean else [("sum", 1), ("prod", -1)]:
        results |= {
            f"{kind}_scan": f'scan_vector("{kind}", x, load(data, thread), {step})',
            f"{kind}_prefix": f'prefix_unrolled("{kind}", x, load(data, thread), {step})',
            f"{kind}_warp_scan": f'warp_scan("{kind}", x, 32, {step})',
            f"{kind}_scan_apart": f'warp_scan("{kind}", x, 4, {-2 * step})',
        }
    results["lane"] = "from_lane(x, thread * 5 - 3)"
    for name, expression in results.items():
        lines.append(f"store(out_{name}, i, {expression}, 4)")
        outputs[f"out_{name}"] = blank(dtype, 4096)
    return handwritten("\n".join(lines), threads=64, blocks=8, data=values(dtype, 4096)[0], **outputs)


def last_block():
    body = """
        row = check_index(load(rows, block * 64 + thread), 64, thread < 60)
        store(out_partials, block * 64 + thread, row * 3 + i64(block))
        barrier()
        fence(thread == 0)
        ticket = take_ticket(out_tickets, 1, 300, thread == 0)
        fence(ticket == 299)
        if block_any(ticket == 299):
            total = i64(0)
            for partial in range(0, 300, 1):
                total = total + load(out_partials, thread + partial * 64)
            store(out_total, thread, total)
    """
    rows = torch.randint(64, (300, 64))
    rows[:, 60:] = -5
    outputs = {"out_partials": blank(DType.i64, 300 * 64), "out_total": blank(DType.i64, 64)}
    return handwritten(body, threads=64, blocks=300, rows=rows, out_tickets=blank(DType.u32, 2), **outputs)


def waiting_block():
    body = """
        take_ticket(out_tickets, 1, 8, thread == 0)
        store(out_partials, block * 32 + thread, thread * block)
        barrier()
        fence(thread == 0)
        take_ticket(out_tickets, 0, 8, thread == 0)
        wait_until_all_taken(out_tickets, 0, thread == 0)
        fence(thread == 0)
        barrier()
        store(out_started, block * 32 + thread, all_taken(out_tickets, 1, thread == 0))
        store(out_mirrored, block * 32 + thread, load(out_partials, 255 - block * 32 - thread))
    """
    outputs = {name: blank(DType.u32, 256) for name in ("out_tickets", "out_partials", "out_mirrored")}
    return handwritten(body, blocks=8, out_started=blank(DType.boolean, 256), **outputs)


def posting_block():
    """Each block reads what the one before it posts."""
    lines, buffers = ["place = (block * 32 + thread) * 2"], {}
    for dtype in (DType.i8, DType.f32, DType.f64):
        lines += [
            f"post(out_mailbox_{dtype}, place, load(data_{dtype}, place, 2), 2, thread != 3)",
            f'got_{dtype} = wait_for_post(out_mailbox_{dtype}, place - 64, "{dtype}", 2, (block > 0) & (thread > 3))',
            f"store(out_{dtype}, place, got_{dtype}, 2)",
        ]
        buffers |= {f"data_{dtype}": values(dtype, 512)[1], f"out_{dtype}": blank(dtype, 512)}
        buffers[f"out_mailbox_{dtype}"] = blank(DType.u32, 2048)
    return handwritten("\n".join(lines), blocks=8, **buffers)


def cluster_exchange(dtype, size):
    body = f"""
        large = shared("{dtype}", 8192, 16)
        table = shared("{dtype}", {size})
        wait_for_previous_kernel()
        store(large, 8191 - thread, load(data, block * 32 + thread))
        barrier()
        wait_for_cluster_start()
        send(table, thread, block % {size}, load(large, 8160 + thread), thread < {size})
        cluster_barrier()
        store(out, block * 32 + thread, load(table, thread % {size}))
    """
    return handwritten(
        body, 32, 32, size, 16 + 8192 * dtype.itemsize, data=values(dtype, 1024)[0], out=blank(dtype, 1024)
    )


def shared_divisor_block():
    """Quotients of any bits, of all-ones significands, and of pairs near both ends of the quick way's range."""
    count = 1 << 18
    x, d = (torch.randint(2**23, (n,), dtype=torch.int32) for n in (count, count // 8))
    x[::5], d[::7] = 2**23 - 1, 2**23 - 1
    x = (x | torch.randint(127 - 82, 127 + 82, (count,), dtype=torch.int32) << 23).view(torch.float32)
    d = (d | torch.randint(127 - 42, 127 + 42, (count // 8,), dtype=torch.int32) << 23).view(torch.float32)
    x[::3] *= -1
    x[::11] *= 0
    edges = edge_values(torch.float32)
    x[: 8 * len(edges) ** 2 : 8], d[: len(edges) ** 2] = edges.repeat_interleave(len(edges)), edges.repeat(len(edges))
    body = "i = block * 256 + thread\nstore(out, i * 8, load(x, i * 8, 8) / load(d, i), 8)"
    return handwritten(body, threads=256, blocks=count // 2048, x=x, d=d, out=blank(DType.f32, count))


def scatters(dtype):
    """Factors of one and two, and sums of them, are exact in any order."""
    lines = [
        "i = block * 256 + thread * 4",
        "x = load(data, i, 4)",
        'scatter("assign", out_assign, 508 - i, x, 4, thread != 3)',
    ]
    outputs = {"out_assign": blank(dtype, 512)}
    for kind in COMBINERS if dtype.bits >= 32 else ():
        lines.append(f'scatter("{kind}", out_{kind}, (i + vector(4)) * 7 % 61, x, 1, thread % 5 != 0)')
        lines.append(f'scatter("{kind}", out_{kind}_vectors, thread % 16 * 4, x, 4)')
        outputs |= {f"out_{kind}{form}": torch.randint(1, 4, (64,)).to(dtype.torch) for form in ("", "_vectors")}
    data = torch.tensor([1, 2, 3] if dtype.kind == "uint" else [1, 2, -1])[torch.randint(3, (512,))].to(dtype.torch)
    return handwritten("\n".join(lines), threads=64, blocks=2, data=data, **outputs)


def block_totals(dtype):
    """Scatters to shared memory, on which many of a warp's threads collide."""
    lines, outputs = ["x = load(data, thread * 4, 4)"], {}
    for kind in COMBINERS:
        lines += [
            f'{kind}_totals = shared("{dtype}", 256)',
            f"store({kind}_totals, thread * 4, {dtype}(2), 4)",
            "barrier()",
            f'scatter("{kind}", {kind}_totals, thread * thread % 7 * 4, x, 4, thread % 5 != 0)',
            f'scatter("{kind}", {kind}_totals, (thread + vector(4)) % 11 + 32, x)',
            "barrier()",
            f"store(out_{kind}, thread * 4, load({kind}_totals, thread * 4, 4), 4)",
        ]
        outputs[f"out_{kind}"] = blank(dtype, 256)
    data = torch.tensor([1, 2, 3] if dtype.kind == "uint" else [1, 2, -1])[torch.randint(3, (256,))].to(dtype.torch)
    return handwritten("\n".join(lines), threads=64, data=data, **outputs)


def claiming_block():
    """Two warps ask for each slot, and take it if their keys agree. Two threads of one warp take none."""
    body = """
        owners = shared("u32", 64)
        askers = shared("u32", 64)
        store(owners, thread, u32(0xFFFFFFFF))
        store(askers, thread, u32(0xFFFFFFFF))
        barrier()
        slot = thread % 32
        claim(owners, askers, thread // 2 + 32, thread // 2, thread < 64)
        claim(owners, askers, slot, where(slot % 3 == 0, thread, slot) + 100, slot != 7)
        barrier()
        store(out_owners, thread, load(owners, thread))
        barrier()
        store(out_answers, thread, claim(owners, askers, slot, thread + 100, slot % 3 != 0))
        total = thread
        for step in range(0, most_in_warp(thread % 40)):
            total = total + where(thread % 40 > step, thread, 0)
        store(out_looped, thread, total)
    """
    outputs = {name: blank(DType.u32, 64) for name in ("out_owners", "out_looped")}
    return handwritten(body, threads=64, out_answers=blank(DType.boolean, 64), **outputs)


def random_block():
    lines, outputs = ["seed = load(seeds, block)"], {}
    for width in (1, 2, 4, 8):
        lines.append(f"i{width} = (block * 64 + unroll(2) * 32 + thread) * {width}")
        lines.append(f"store(out_{width}, i{width}, random_bits(seed, 3, u64(i{width}) + {2**35}, {width}), {width})")
        outputs[f"out_{width}"] = blank(DType.u32, 128 * width)
    lines.append("store(out_apart, i4, random_bits(seed, 0, i4 + vector(4) * 3), 4)")
    return handwritten(
        "\n".join(lines), blocks=2, seeds=torch.tensor([-(3**39), 12345]), out_apart=blank(DType.u32, 512), **outputs
    )


def widening(dtype):
    """Every byte, as each kind of quantized value."""
    lines, outputs = (
        ["i = (unroll(2) * 32 + thread) * 4", "unsigned = load(data, i, 4)", 'signed = bitcast(unsigned, "i8")'],
        {},
    )
    for quantized, byte, zeros in (("unsigned", "u8", (0, 7, 128, 255)), ("signed", "i8", (0, 5, -128, 127))):
        calls = [(f'widen({quantized}, "{dtype}", {zero})', 4) for zero in zeros]
        calls += [
            (f'widen_nibbles({quantized}, "{dtype}", {z}, "{n}")', 8) for z in (0, 8, -16) for n in ("low", "high")
        ]
        calls += [(f"interleaved({calls[-1][0]}, {ways})", 8) for ways in (2, 4)]
        single = f'bitcast(load(data, unroll(8) // 4 * 128 + thread * 4 + unroll(8) % 4), "{byte}")'
        calls += [(f'joined(widen_nibbles({single}, "{dtype}", 8, "{first}"), 4)', 8) for first in ("low", "high")]
        for call, width in calls:
            lines.append(f"store(out_{len(outputs)}, i * {width // 4}, {call}, {width})")
            outputs[f"out_{len(outputs)}"] = blank(dtype, 64 * width)
    for rows, width in ((8, 8), (4, 2)):
        fragment = f"load(data, (unroll({rows}) * 5 + thread) % 32 * 8, {width})"
        lines.append(
            f"store(out_turned_{rows}, (unroll({width}) * 32 + thread) * {rows}, transposed({fragment}), {rows})"
        )
        outputs[f"out_turned_{rows}"] = blank(DType.u8, 32 * rows * width)
    return handwritten("\n".join(lines), data=torch.randperm(256).to(torch.uint8), **outputs)


def tensor_cores(dtype):
    """Two warps, on whole numbers, whose sums are exact in any order."""
    body = f"""
        table = shared("{dtype}", 2048)
        place = (unroll(2) * 64 + thread) * 8
        copy_async(table, place, data, place + 1024, 8, thread != 5)
        commit_copies()
        copy_async(table, place + 1024, loose, place, 8)
        commit_copies()
        wait_for_copies(1)
        store(out_early, place, load(table, place, 8), 8)
        wait_for_copies(0)
        barrier()
        copy_async(table, thread * 2, data, thread * 6, 2, True, thread < 9)
        commit_copies()
        wait_for_copies(0)
        barrier()
        start = thread % 8 * 64 + thread % 32 // 8 * 8
        kept = load_fragments(table, start + unroll(4) * 512 + thread // 32 * 32)
        x = joined(load_fragments(table, start + unroll(4) // 2 * 1024 + unroll(4) % 2 * 32), 2)
        sums = repeated(f32(thread + unroll(2) * 3 + vector(2)), 2, 2)
        place = (unroll(4) * 64 + thread) * 4
        store(out_fragments, place * 2, kept, 8)
        store(out_turned, place * 2, load_transposed_fragments(table, start + unroll(4) * 512), 8)
        for _ in range(uniform(thread // 64 + 2)):
            barrier()
        store(out_dense, place, mma(sums, load(data, place % 128 * 16, 16), x), 4)
        store(out_sparse, place, sparse_mma(sums, kept, load(positions, place // 4), x), 4)
    """
    nibbles = torch.tensor([4, 8, 12, 9, 13, 14])[torch.randint(6, (256, 4))]
    inputs = {name: torch.randint(-9, 9, (2049,)).to(dtype.torch)[k:] for k, name in enumerate(["data", "loose"])}
    inputs["positions"] = (nibbles << torch.arange(0, 16, 4)).sum(1).to(torch.int16)
    outputs = {"out_early": blank(dtype, 1024), "out_fragments": blank(dtype, 2048), "out_turned": blank(dtype, 2048)}
    outputs |= {name: blank(DType.f32, 1024) for name in ("out_dense", "out_sparse")}
    return handwritten(body, threads=64, **inputs, **outputs)


CASES = {
    f"{make.__name__}-{dtype}": functools.partial(make, dtype)
    for make in (elementwise, accesses, collectives)
    for dtype in DType
    if make is not collectives or not dtype.is_float8
}
CASES.update({f"scatters-{dtype}": functools.partial(scatters, dtype) for dtype in DType})
CASES.update(
    {make.__name__: make for make in (last_block, waiting_block, posting_block, random_block, shared_divisor_block)}
)
for make, dtype in itertools.product((widening, tensor_cores), (DType.f16, DType.bf16)):
    CASES[f"{make.__name__}-{dtype}"] = functools.partial(make, dtype)
CASES.update({f"block_totals-{t}": functools.partial(block_totals, t) for t in DType if t.bits >= 32})
CASES["claiming_block"] = claiming_block
CLUSTERS = {DType.f32: 16, DType.f64: 8, DType.i16: 4, DType.u8: 2}
CASES.update({f"cluster of {n}": functools.partial(cluster_exchange, dtype, n) for dtype, n in CLUSTERS.items()})


def disagreement(name, emulated, real):
    if emulated.is_floating_point() and emulated.itemsize == 1:
        same = (emulated.view(torch.uint8) == real.view(torch.uint8)) | (emulated.isnan() & real.isnan())
    elif emulated.is_floating_point():
        limits = torch.finfo(emulated.dtype)
        ulps = min(ULPS.get(name, 0), 1 if emulated.itemsize == 2 else 1000)
        a, b = emulated.double(), real.double()
        least = 1 if name == "logaddexp" else limits.tiny  # Its last sum can cancel.
        close = (a - b).abs() <= ulps * limits.eps * a.abs().clamp(min=least) if ulps else False
        same = ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan()) | (close & (a != b) & a.isfinite())
    else:
        same = (emulated.view(torch.uint8) == real.view(torch.uint8)).view(len(real), -1).all(1)
    wrong = (~same).nonzero().flatten().tolist()
    return wrong and f"{name} at {wrong[:4]}: {[(emulated[k].item(), real[k].item()) for k in wrong[:4]]}"


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_and_the_emulator_agree(case):
    kernel, blocks, emulated = CASES[case]()
    if kernel.cluster > target_of(torch.device("cuda")).largest_cluster:
        pytest.skip("this GPU has no such clusters")
    real = [
        t.new_empty(0, device="cuda").set_(t.untyped_storage().cuda(), t.storage_offset(), t.shape) for t in emulated
    ]
    EmulatedKernel(kernel)(blocks, emulated)
    LoadedKernel(kernel, 0)(blocks, real)
    pairs = zip(kernel.parameters, emulated, real, strict=True)
    problems = [disagreement(p.name.removeprefix("out_"), a.flatten(), b.cpu().flatten()) for p, a, b in pairs]
    assert not any(problems), "\n".join(filter(None, problems))


@pytest.mark.parametrize("case", CASES)
def test_each_case_runs_in_the_emulator(case):
    kernel, blocks, buffers = CASES[case]()
    before = [replica(buffer) for buffer in buffers]
    EmulatedKernel(kernel)(blocks, buffers)
    changed = [not torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(before, buffers, strict=True)]
    assert sum(changed) > len(changed) / 4
    assert all(
        parameter.type.writable for parameter, differs in zip(kernel.parameters, changed, strict=True) if differs
    )


@pytest.mark.parametrize(
    "case", [name for name in CASES if name.endswith(("-bf16", "-f64", "-i8", "-boolean", "block"))]
)
def test_the_lowerings_assemble_for_the_oldest_supported_gpu(case):
    assert compile_cubin(CASES[case]()[0], (8, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize("size", CLUSTERS.values())
def test_the_cluster_lowerings_assemble(size):
    assert compile_cubin(CASES[f"cluster of {size}"]()[0], (9, 0)).startswith(b"\x7fELF")


def test_the_cases_use_every_primitive():
    trees = [ast.parse(make()[0].source) for make in CASES.values()]
    called = {node.func.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)}
    assert set(SIGNS) == set(OPERATORS) <= set(ELEMENTWISE)
    # `entry` needs tables, which the next test passes. Hopper's primitives have test_hopper.py.
    assert set(RULES) - set(vars(hopper)) - set(OPERATORS) - called == {"entry"}


def test_tables_and_numbers_as_parameters(device):
    source = """
def by_hand(out_table, factor, count, length_table):
    out = entry(out_table, block_id())
    for start in range(0, count, 32):
        i = thread_id() + start
        store(out, i, f32(i) * factor, 1, i < u32(entry(length_table, block_id())))
"""
    types = [
        TableType(PointerType(DType.f32, True), 3, 0),
        Number(DType.f64),
        Number(DType.i64),
        TableType(Number(DType.i64), 3, 3),
    ]
    kernel = Kernel(
        "by_hand", source, tuple(map(Parameter, ["out_table", "factor", "count", "length_table"], types)), 32
    )
    outputs = [torch.zeros(length, device=device) for length in (5, 70, 33)]
    build(kernel, outputs[0].device)(3, [outputs], [0.5, 70, (5, 70, 33)])
    torch.testing.assert_close(outputs, [torch.arange(len(out), device=device) / 2 for out in outputs])
    assert compile_cubin(kernel, (8, 0)).startswith(b"\x7fELF")
