"""`check_bounds` on a GPU, and the emulator: an access one past its tensor is reported and not made."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxfuser
from fxfuser.inspection.report import Report
from fxfuser.language import hopper
from fxfuser.language.dtypes import DType
from fxfuser.language.kernel import Kernel, Parameter
from fxfuser.language.primitives import RULES, PointerType, TableType
from fxfuser.runtime import launcher
from fxfuser.runtime.building import build
from fxfuser.runtime.devices import target_of
from fxfuser.runtime.gpu.compile import pipeline, workers
from fxfuser.runtime.gpu.compile.cubins import compile_cubin
from fxfuser.runtime.gpu.compile.numba_binding import compile_ptx

from support import handwritten, kernels_of, logging_backend, plant

pytestmark = pytest.mark.filterwarnings("error::fxfuser.ModeWarning")

LAST = "block 1, thread 31"
TABLES = """
first = shared("f32", 32{})
second = shared("f32", 32{})
store(first, thread, f32(1))
store(second, thread, f32(2))
barrier()
"""
STATIC, DYNAMIC = TABLES.format("", ""), TABLES.format(", 0", ", 128")
# With `OFF` as 0 each is sound. With 1, the last thread goes one element, or one vector, too far.
# The tensors have 64 elements, the vectors 256, and `i` counts the 64 threads.
CASES = {
    "load": ("store(out, i, load(x, i + OFF))", "load of x[64]", 64),
    "load below the start": ("store(out, i, load(x, i64(63 - i) - OFF))", "load of x[-1]", 64),
    "store": ("store(out, i + OFF, f32(7))", "store of out[64]", 64),
    "vector load": ("store(out_vectors, i * 4, load(vectors, (i + OFF) * 4, 4), 4)", "load of vectors[256]", 256),
    "vector store": ("store(out_vectors, (i + OFF) * 4, f32(7), 4)", "store of out_vectors[256]", 256),
    "vector that overhangs": (
        "store(out_vectors, i * 4, load(ragged, i * 4, 4, i * 4 + vector(4) < 255 + OFF), 4)",
        "load of ragged[255]",
        255,
    ),
    "unaligned vector": ("store(out_loose, i * 4 + OFF, f32(7), 4)", "store of out_loose[256]", 256),
    "prefetch": ("prefetch(x, i + OFF)", "prefetch of x[64]", 64),
    "scatter": ('scatter("assign", out, i + OFF, f32(7))', "scatter of out[64]", 64),
    "atomic add": ('scatter("sum", out, i + OFF, f32(7))', "scatter of out[64]", 64),
    "compare and swap": ('scatter("max", out, i + OFF, f32(7))', "scatter of out[64]", 64),
    "ticket": ("take_ticket(out_counters, i + OFF, 9, i < 64)", "take_ticket of out_counters[64]", 64),
    "look at tickets": ("all_taken(out_counters, i + OFF, i < 64)", "all_taken of out_counters[64]", 64),
    "wait for tickets": (
        "wait_until_all_taken(out_counters, i + OFF, i < 64)",
        "wait_until_all_taken of out_counters[64]",
        64,
    ),
    "post": ("post(out_counters, thread + OFF, f32(7), 1, block == 1)", "post of out_counters[64]", 64),
    "wait for a post": (
        "post(out_counters, thread, f32(7), 1, block == 1)\n"
        'wait_for_post(out_counters, thread + OFF, "f32", 1, (block == 1) & (thread == 31))',
        "wait_for_post of out_counters[64]",
        64,
    ),
    "shared scatter": (STATIC + 'scatter("sum", first, thread + block * OFF, f32(7))', "scatter of first[32]", 32),
    "claim": (
        'owners = shared("u32", 32)\naskers = shared("u32", 32)\nstore(owners, thread, thread)\n'
        "store(askers, thread, thread)\nbarrier()\nclaim(owners, askers, thread + block * OFF, thread, i < 64)",
        "claim of owners[32]",
        32,
    ),
    "shared load": (STATIC + "store(out, i, load(first, thread + block * OFF))", "load of first[32]", 32),
    "shared store": (
        STATIC + "store(first, thread + block * OFF, f32(7))\nbarrier()\nstore(out, i, load(second, thread))",
        "store of first[32]",
        32,
    ),
    "dynamic shared load": (DYNAMIC + "store(out, i, load(first, thread + block * OFF))", "load of first[32]", 32),
    "dynamic shared store": (
        DYNAMIC + "store(first, thread + block * OFF, f32(7))\nbarrier()\nstore(out, i, load(second, thread))",
        "store of first[32]",
        32,
    ),
    "copy's source": (
        STATIC + "copy_async(first, thread, x, i + OFF, 1)\ncommit_copies()\nwait_for_copies(0)\n"
        "store(out, i, load(first, thread))",
        "copy_async of x[64]",
        64,
    ),
    "copy's place": (
        STATIC + "copy_async(first, thread + block * OFF, x, i, 1)\ncommit_copies()\nwait_for_copies(0)",
        "copy_async of first[32]",
        32,
    ),
    "fragments": (
        'rows = shared("f16", 256)\nstore(rows, thread * 8, f16(1), 8)\nbarrier()\n'
        "store(out_vectors, i % 32 * 8, f32(load_fragments(rows, (thread + block * OFF) * 8)), 8, block == 1)",
        "load_fragments of rows[256]",
        256,
    ),
    "transposed fragments": (
        'rows = shared("f16", 256)\nstore(rows, thread * 8, f16(1), 8)\nbarrier()\nplace = (thread + block * OFF) * 8\n'
        "store(out_vectors, i % 32 * 8, f32(load_transposed_fragments(rows, place)), 8, block == 1)",
        "load_transposed_fragments of rows[256]",
        256,
    ),
    "send": (
        STATIC + "cluster_barrier()\nsend(first, 1 - block, thread + block * OFF, f32(7), i < 64)\n"
        "cluster_barrier()\nstore(out, i, load(second, thread))",
        "send of first[32]",
        32,
    ),
}
LENGTHS = {"x": 64, "out": 64, "out_counters": 64, "vectors": 256, "out_vectors": 256, "out_loose": 256, "ragged": 255}
NEIGHBOUR = 5


def among_neighbours(length, device, dtype=torch.float32):
    """Zeros, and the storage in which they lie between other live values."""
    storage = torch.full((length + 32,), NEIGHBOUR, dtype=dtype, device=device)
    return storage[16:-16].zero_(), storage


def by_hand(body, device):
    tensors, storages = {}, []
    for name, length in LENGTHS.items():
        tensors[name], storage = among_neighbours(length, device, torch.int32 if "counters" in name else torch.float32)
        storages.append(storage)
    tensors["out_counters"] = tensors["out_counters"].view(torch.uint32)
    cluster = 2 if "cluster" in body else 1
    kernel, blocks, buffers = handwritten(f"i = block * 32 + thread\n{body}", 32, 2, cluster, 256, **tensors)
    return replace(kernel, checks_bounds=True), blocks, buffers, storages


def launch(kernel, blocks, buffers):
    device = torch.device(buffers[0][0].device)
    if kernel.cluster > target_of(device).largest_cluster:
        pytest.skip("this GPU has no clusters")
    build(kernel, device)(blocks, buffers)


@pytest.mark.parametrize("kind", CASES)
def test_an_access_one_too_far_is_reported_and_not_made(device, kind):
    body, access, extent = CASES[kind]
    kernel, blocks, buffers, storages = by_hand(body.replace("OFF", "1"), device)
    with pytest.raises(fxfuser.KernelFault) as raised:
        launch(kernel, blocks, buffers)
    first, second = str(raised.value).splitlines()
    assert first == f"out-of-bounds {access} in {LAST}: the extent is {extent}"
    line, statement = re.fullmatch(r"  in by_hand, line (\d+): (.*)", second).groups()
    assert kernel.source.splitlines()[int(line) - 1].strip() == statement and access.split()[0] in statement
    for storage in storages:
        assert (storage[:16] == NEIGHBOUR).all() and (storage[-16:] == NEIGHBOUR).all(), "a neighbour was written"
        assert not (storage[16:-16] == NEIGHBOUR).any(), "a neighbour was read"
    if "second" in body:  # Only a stray access gets a 7 into the second table, or a 2 out of the first.
        assert not (buffers[1] == (2 if "load(first" in body else 7)).any()
    launch(*by_hand(body.replace("OFF", "0"), device)[:3])


def test_the_cases_cover_every_primitive_that_takes_a_pointer():
    takes_pointer = {
        name for name, rule in RULES.items() if PointerType in getattr(rule, "__annotations__", {}).values()
    }
    # Hopper's need a kernel with warpgroups. They have test_warpgroups.py and test_dense_running.py.
    assert takes_pointer - {"shared", *vars(hopper)} == {access.split()[0] for _, access, _ in CASES.values()}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "store(out_vectors, i * 4 + 1, f32(7), 4, i == 9)",
            r"misaligned 16-byte access to out_vectors\[37\] in block 0",
        ),
        (
            STATIC + "cluster_barrier()\nsend(first, block + 1, thread, f32(7), i < 64)\ncluster_barrier()",
            "has no block 2",
        ),
    ],
    ids=["misaligned", "no such block"],
)
def test_what_would_cost_the_context_is_reported_too(device, body, message):
    with pytest.raises(fxfuser.KernelFault, match=message):
        launch(*by_hand(body, device)[:3])
    assert torch.ones(3, device=device).sum() == 3


@pytest.mark.parametrize(
    ("position", "length", "access"),
    [
        ("block_id()", 8, r"store of out_table\[1\]\[7\].* extent is 7"),
        ("block_id() + 1", 7, r"entry of out_table\[3\]"),
    ],
    ids=["entry", "table"],
)
def test_each_entry_of_a_table_has_its_own_extent(device, position, length, access):
    source = f"""def by_hand(out_table):
    out = entry(out_table, {position})
    store(out, thread_id(), f32(7), 1, thread_id() < {length})
"""
    table = Parameter("out_table", TableType(PointerType(DType.f32, writable=True), 3, 0))
    entries, storages = zip(*(among_neighbours(n, device) for n in (9, 7, 8)), strict=True)
    with pytest.raises(fxfuser.KernelFault, match=access):
        launch(Kernel("by_hand", source, (table,), 32, checks_bounds=True), 3, [list(entries)])
    assert storages[1][-16] == NEIGHBOUR
    assert length == 8 or not entries[0].any(), "the block with no entry wrote to the first entry"


@pytest.mark.parametrize("kind", ["vector that overhangs", "compare and swap", "wait for tickets", "send"])
def test_the_checked_lowerings_assemble(kind):
    kernel = by_hand(CASES[kind][0].replace("OFF", "1"), "cpu")[0]
    assert compile_cubin(kernel, (9, 0)).startswith(b"\x7fELF")


def test_many_accesses_at_constant_places_compile_in_time(monkeypatch):
    body = 'table = shared("f32", 64)\nstore(out, i, reduce_unrolled("sum", load(table, unroll(64))))'
    monkeypatch.setattr(workers, "_cores", lambda: 2)
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_JOB", 100)
    workers.start()
    (job,) = workers.as_completed([workers.submit(pipeline.compile_kernel, by_hand(body, "cpu")[0], (9, 0))])
    workers.stop()
    assert not job.harm and job.outcome.value.cubin.startswith(b"\x7fELF")


def test_the_check_keeps_every_access_and_leaves_nothing_when_off():
    (lowered,) = kernels_of(lambda x, w: F.layer_norm(x, (1025,), w).sum(0), (4096, 1025), (1025,))[:1]
    plain, checked = (compile_ptx(replace(lowered.kernel, checks_bounds=on), (9, 0)) for on in (False, True))
    accesses = [re.findall(r"(?:ld|st)\.(?:global|shared)\S*\.b32", ptx) for ptx in (plain, checked)]
    assert sorted(accesses[0]) == sorted(accesses[1]) and "ld.global.nc.v4.b32" in accesses[0]
    for trace in ("atom.global.exch.b64", "ld.global.ca.u64", f"_param_{len(lowered.kernel.parameters)}"):
        assert trace in checked and trace not in plain


def scale_and_shift(x, y):
    scaled = x * 2
    return scaled + y


@pytest.mark.parametrize("how", ["option", "environment"])
def test_a_bad_access_names_the_users_tensor_and_line(device, monkeypatch, how):
    monkeypatch.setenv("FXFUSER_CHECK_BOUNDS", "1" if how == "environment" else "0")
    options = {"check_bounds": True} if how == "option" else None
    x, y = torch.randn(2, 999, device=device)
    with monkeypatch.context() as planted:
        plant(planted, r"(load\(in0, \w+)", r"\1 + 1")
        with pytest.raises(fxfuser.KernelFault) as raised:
            torch.compile(scale_and_shift, backend="fxfuser", options=options)(x, y)
    line = scale_and_shift.__code__.co_firstlineno + 1
    assert re.fullmatch(
        r"out-of-bounds load of in0\[999\] in block \d+, thread \d+: the extent is 999\n"
        r"  in pointwise_mul_add, line \d+: x0 = load\(in0, .*\n"
        r"  in0 is arg0_1, float32\[999\]\n"
        rf"  from {re.escape(__file__)}:{line}: scaled = x \* 2",
        str(raised.value),
    ), raised.value
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(scale_and_shift, backend="fxfuser", options=options)(x, y), x * 2 + y)


def test_a_bad_access_in_a_reductions_scratch_space_does_not_spoil_the_next(device, monkeypatch):
    x = torch.ones(1 << 20, device=device)
    with monkeypatch.context() as planted:
        plant(planted, r"(take_ticket\(\w+, )(\w+)", r"\1\2 + u32(block == 3)")
        with pytest.raises(fxfuser.KernelFault, match=r"take_ticket of \w+\[1\] in block 3, thread 0: the extent is 1"):
            torch.compile(lambda x: x.sum(), backend="fxfuser", options={"check_bounds": True})(x)
    assert torch.compile(lambda x: x.sum(), backend="fxfuser", options={"check_bounds": True})(x) == len(x)


def test_a_bad_index_is_an_exception_with_its_line_and_writes_nothing(device):
    def put(x, rows):
        x[rows] = 7.0

    x, storage = among_neighbours(12, device)
    compiled = torch.compile(put, backend="fxfuser", options={"check_bounds": True})
    with pytest.raises(IndexError, match=r"(?s)dimension of size 4, in block 0, thread \d+: it is 4.*x\[rows\] = 7"):
        compiled(x.view(4, 3), torch.tensor([4], device=device))
    assert storage.sum() == NEIGHBOUR * 32
    compiled(x.view(4, 3), torch.tensor([-1], device=device))
    assert x.tolist() == [0] * 9 + [7] * 3


@pytest.mark.gpu
def test_the_same_kernels_run_with_the_check_as_without(monkeypatch):
    built, reports = [], []
    monkeypatch.setattr(launcher, "build", lambda kernel, device: built.append(kernel) or build(kernel, device))
    x = torch.randn(512, 4097, device="cuda")
    for is_on in (False, True):
        ran = []
        torch.compiler.reset()
        torch.compile(lambda x: (x.softmax(1) @ x.t()).sum(0), backend=logging_backend(ran, check_bounds=is_on))(x)
        reports.append(str(Report(ran)))
    assert reports[0] == reports[1] and [kernel.checks_bounds for kernel in built] == [False, False, True, True]
    assert [replace(kernel, checks_bounds=True, register_limits=()) for kernel in built[:2]] == built[2:]


@pytest.mark.gpu
@pytest.mark.parametrize("graph", ["ours", "the caller's"])
def test_a_bad_access_in_a_cuda_graph_is_raised(monkeypatch, graph):
    """The planted load strays only where it finds a one."""
    plant(monkeypatch, r"(    x0 = load\(in0, (\w+)(.*)\n)", r"\1    load(in0, \2 + u32(x0 == 1) * 1024)\n")
    options = {"check_bounds": True, "mode": "reduce-overhead" if graph == "ours" else "default"}
    step = compiled = torch.compile(lambda x: (x * 2) @ x, backend="fxfuser", options=options)
    x = torch.zeros(1024, device="cuda")
    for _ in range(3):
        assert compiled(x) == 0
    if graph != "ours":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            compiled(x)

        def step(x):
            captured.replay()
            compiled(torch.zeros_like(x))

    x[0] = 1
    with pytest.raises(fxfuser.KernelFault, match=r"(?s)load of in0\[1024\].*x \* 2.*in the replay of a CUDA graph"):
        step(x)
    assert compiled(x.fill_(2)) == 8 * 1024
