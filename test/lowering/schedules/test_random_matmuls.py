"""Random graphs of matmuls, pointwise ops, views, cats, reductions and updates give eager's results when they fuse.

`FXFUSER_TEST_PROGRAMS=3000` runs more of them, in parts that `pytest -n` spreads, and `FXFUSER_TEST_SEED` others.
"""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F

from fxfuser.inspection.report import Report
from fxfuser.lowering.dense_variants import DenseVariants
from fxfuser.lowering.matmul_variants import MatmulVariants
from fxfuser.lowering.schedules.dense.candidates import CANDIDATES

from dense_support import always_fuse, needs_hopper
from support import aliasing, layout, logging_backend, plan_for, replica, whole_storage
from target_support import TARGETS

pytestmark = pytest.mark.usefixtures("eager_sums_in_float32")
PROGRAMS = int(os.environ.get("FXFUSER_TEST_PROGRAMS", "84"))
PER_PART = 6
# No other size is that of the symbolic rows, so a program is right for any number of them.
SYMBOLIC_ROWS, OTHER_ROWS = {"many rows": 35, "few rows": 11}, [131, 2]
# All values are whole numbers up to this, so that sums are exact in any order.
LARGEST = 128

MATMULS = ["{x} @ {right}", "F.linear({x}, {weight})", "F.linear({x}, {weight}, {bias})", "{x}.mT @ {y}"]
MATMULS += ["({x} @ {right}).relu() * F.linear({x}, {weight}).sign()", "torch.addmm({y}, {x}, {square})"]
FOR_FEW_ROWS = ["F.linear({x}, {bytes}.to(dtype))", "F.linear({x}, torch.cat([{weight}, {weight}[:8]]), None)"]
FOR_FEW_ROWS += ["F.linear({x} - {x}.amax(-1, True), {weight})", "{like}.index_copy_(-2, places({x}), {x} + 1)"]
POINTWISE = ["{x} + {y}", "{x} - {like}", "{x} * {y}.sign()", "torch.where({x} > 0, {y}, {x})", "{x}.relu()", "-{x}"]
POINTWISE += ["{x} + {row}", "{x} * {column}", "{x} % 5", "{x}.clamp(-2, 2)", "{x}.contiguous()", "{x} + {y}.mT"]
POINTWISE += ["{x}.float()", "{x}.to(dtype)", "{x}.int()", "{x} > 0", "{x} + torch.tensor(2)", "{x}.flip(-1)"]
POINTWISE += ["{x}.chunk(2, -1)[0] + {y}.chunk(2, -1)[1]", "{x} + {y}.sum(-1, True) % 3", "{x}.tril()"]
POINTWISE += ["{x}.chunk(2, -1)[0] + {half}", "{x}.chunk(2, -1)[1] - {half}", "{x} - {x}[..., :1]", "{y} + {x}.mT"]
VIEWS = ["{x}.mT", "{x}.chunk(2, -1)[0]", "{x}.chunk(2, -1)[1]", "{x}[..., 8:]", "{x}[..., :8]", "{x}[..., 1:, :]"]
VIEWS += ["{x}[..., ::2]", "{x}.unflatten(-1, (2, -1)).movedim(-2, 0)", "{x}.flatten(0, -2)", "{x}[0]", "{x}[None]"]
CATS = ["torch.cat([{x}, {y}], -1)", "torch.cat([{x}, {y}], 0)", "torch.stack([{x}, {y}], -1).flatten(-2)"]
CATS += ["torch.cat({x}.chunk(2, -1)[::-1], -1)", "F.pad({x}, (8, 0))", "{x}.roll(1, -1)"]
REDUCTIONS = ["{x}.float().sum(-1, True) % 64", "{x}.float().sum(-2, True) % 64", "{x}.amax(-1, True)"]
REDUCTIONS += ["{x}.amin(-2)", "{x} - {x}.amax(-1, True)", "{x}.amax()", "{x}.float().cumsum(-1) % 8"]
# The right-hand side is fresh: eager does not define an update from an overlapping tensor.
UPDATES = ["{y}.add_({x} + 1)", "{like}.add_(-{x})", "{y}.copy_({x} - 1)", "{x}.relu_()", "{any}.neg_()"]
UPDATES += ["{x}[..., :8].zero_()", "{like}[..., 8:].sub_(-{x}[..., 8:])", "{row}.add_({x}.amax(-2))"]


def places(x):
    return torch.arange(x.shape[-2], device=x.device).flip(0)


class Program:
    """Source text and arguments. Each step is tried in eager, and dropped if eager refuses it."""

    def __init__(self, seed, kind):
        self.symbolic_rows, has_few_rows = SYMBOLIC_ROWS[kind], kind == "few rows"
        self.random = draw = random.Random(seed)
        self.is_trained, self.is_symbolic = draw.random() < 0.25, draw.random() < 0.25
        self.dtype = draw.choice([torch.bfloat16, torch.float16])
        self.widths = draw.choice([[16], [32], [16, 32], [16, 32, 48], [16, 144], [80], [16, 16, 14]])
        self.shapes, self.dtypes, self.values, self.lines, self.results = {}, {}, {}, [], []
        rows = draw.choice([1, 1, 3, 8, 16] if has_few_rows else [*self.widths, *self.widths, 7, 136])
        rows = self.symbolic_rows if self.is_symbolic else rows
        first = self.argument(*draw.choice([(), (), (), (2,)]), rows, draw.choice(self.widths))
        kinds = [MATMULS, POINTWISE] * 3 + [POINTWISE, VIEWS, VIEWS, CATS, REDUCTIONS]
        kinds += [] if self.is_trained else [UPDATES] * 2 + [FOR_FEW_ROWS] * 3 * has_few_rows
        while not self.results:
            self.step(draw.choice(MATMULS), first)
        for _ in range(draw.choice([4, 8, 12, 16])):
            self.step(draw.choice(draw.choice(kinds)), draw.choice([first, *self.results, *self.results[-2:] * 2]))
        text = "\n".join(self.lines)
        returned = [v for v in self.results if len(re.findall(rf"\b{v}\b", text)) == 1 or draw.random() < 0.15]
        self.names = [name for name in self.shapes if re.search(rf"\b{name}\b", text)]
        self.source = f"def program({', '.join(self.names)}):\n{text}\n    return [{', '.join(returned)}]"

    def scope(self):
        return {"torch": torch, "F": F, "dtype": self.dtype, "places": places}

    def tensor(self, name, rows):
        """Mostly zeros, so that products stay small."""
        shape = [rows if size == self.symbolic_rows else size for size in self.shapes[name]]
        generator = torch.Generator().manual_seed(int(name[1:]))
        is_kept = torch.rand(shape, generator=generator) < 0.3
        return torch.randint(-2, 3, shape, generator=generator).where(is_kept, 0).to(self.dtypes[name])

    def argument(self, *shape, dtype=None):
        name = f"a{len(self.shapes)}"
        self.shapes[name], self.dtypes[name] = shape, dtype or self.dtype
        self.values[name] = self.tensor(name, self.symbolic_rows)
        return name

    def of_shape(self, *shape, reused=0.5):
        known = [name for name, value in self.values.items() if value.shape == shape]
        return self.random.choice(known) if known and self.random.random() < reused else self.argument(*shape)

    def step(self, template, x):
        shape, width = self.values[x].shape, self.random.choice(self.widths)
        if len(shape) < 2:
            template, x, shape = "{x} + " + x, self.results[0], self.values[self.results[0]].shape
        makers = {
            "x": lambda: x,
            "y": lambda: self.of_shape(*shape, reused=0.9),
            "any": lambda: self.random.choice([*self.values]),
            "like": lambda: self.of_shape(*shape, reused=0.3),
            "half": lambda: self.of_shape(*shape[:-1], shape[-1] // 2, reused=0.9),
            "row": lambda: self.of_shape(shape[-1]),
            "column": lambda: self.of_shape(*shape[:-1], 1),
            "right": lambda: self.of_shape(*shape[:-2], shape[-1], width),
            "weight": lambda: self.of_shape(width, shape[-1]),
            "bytes": lambda: self.argument(width, shape[-1], dtype=torch.int8),
            "square": lambda: self.of_shape(shape[-1], shape[-1]),
            "bias": lambda: self.of_shape(width),
        }
        text = template.format(**{key: make() for key, make in makers.items() if f"{{{key}}}" in template})
        try:
            trial = eval(text, self.scope(), {name: replica(value) for name, value in self.values.items()})
        except (RuntimeError, IndexError, TypeError):
            return
        if 0 < trial.numel() < 50_000 and trial.float().abs().max() <= LARGEST:
            self.results.append(name := f"v{len(self.results)}")
            self.values[name] = eval(text, self.scope(), self.values)
            self.lines.append(f"    {name} = {text}")

    def run(self, fn, device, rows):
        """The results, the arguments afterwards, and their gradients."""
        args = [self.tensor(name, rows).to(device).requires_grad_(self.is_trained) for name in self.names]
        for arg in args:
            for dim in (dim for dim, size in enumerate(arg.shape) if size == rows == self.symbolic_rows):
                torch._dynamo.maybe_mark_dynamic(arg, dim)
        results = fn(*args)
        roots = [result for result in results if result.requires_grad]
        seeds = [(torch.arange(t.numel()).view(t.shape) % 3 - 1).to(t) for t in roots]
        return results, args, torch.autograd.grad(roots, args, seeds, materialize_grads=True) if roots else ()


def check_program(program, device):
    """Holds `program` to eager, and returns how many of its kernels have matmuls."""
    scope, ran = program.scope(), []
    exec(program.source, scope)
    torch.compiler.reset()
    compiled = torch.compile(scope["program"], backend=logging_backend(ran), fullgraph=True)
    for rows in [program.symbolic_rows, *OTHER_ROWS * program.is_symbolic]:
        try:
            right_results, right_args, right_gradients = program.run(scope["program"], device, rows)
        except (RuntimeError, IndexError):  # It needs more rows, or an even number.
            assert rows != program.symbolic_rows
            continue
        results, args, gradients = program.run(compiled, device, rows)
        torch.testing.assert_close(results, right_results, rtol=0, atol=0)
        torch.testing.assert_close([*map(whole_storage, args)], [*map(whole_storage, right_args)], rtol=0, atol=0)
        assert [*map(layout, results)] == [*map(layout, right_results)]
        assert aliasing([*args, *results]) == aliasing([*right_args, *right_results])
        for gradient, right in zip(gradients, right_gradients, strict=True):
            # Ties share the gradient of a maximum, so gradients are not whole numbers.
            torch.testing.assert_close(gradient, right, rtol=0, atol=2**-6 * right.abs().max().item())
    assert str(Report(ran))
    groups = (part.group for graph in {*ran} for part in graph.plan.partitions if part.group)
    return sum(bool(group.dense_matmuls or group.matmuls) for group in groups)


@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=[pytest.mark.slow] if part else []) for part in range(-(-PROGRAMS // PER_PART))]
)
@pytest.mark.parametrize("kind", SYMBOLIC_ROWS)
def test_random_programs_match_eager(device, kind, part, monkeypatch):
    needs_hopper(device)
    first, fused = (int(os.environ.get("FXFUSER_TEST_SEED", "0")) << 16) + part * PER_PART, 0
    for seed in range(first, first + PER_PART):
        with monkeypatch.context() as patch:
            program = prepared(seed, kind, patch, device)
            fused += bool(check_program(program, device))
    assert fused >= PER_PART // 3


def prepared(seed, kind, patch, device):
    """Draws a program, and the configuration, route and checks under which it runs."""
    program = Program(seed, kind)
    shape, route = program.random.choice([None, *CANDIDATES]), program.random.choice([*"kkkkk", "library", "verify"])
    always_fuse(patch, shape)
    for module in ("lowering.matmul_routing", "rewrites.joined_weights") if kind == "few rows" else ():
        patch.setattr(f"fxfuser.{module}.LEAST_DENSE_WEIGHT", 1)
    patch.setattr("fxfuser.partition.in_place_reuse._LEAST_BYTES", 1)
    for name in ("_MULTIPLIES_PER_COPY", "_LEAST_MULTIPLIES") if 14 in program.widths else ():
        patch.setattr(f"fxfuser.rewrites.matmuls.{name}", 0)  # Pads them.
    if device == "cpu":
        plan_for(patch, TARGETS["sm_90"]._replace(multiprocessors=2))
    if route == "library":
        patch.setattr(DenseVariants, "_is_too_small", lambda *_: True)
        patch.setattr(MatmulVariants, "_has_few_enough_rows", lambda *_: False)
    if route == "verify":
        patch.setenv("FXFUSER_VERIFY", "1")
    print(f"seed {seed}, {shape}, {route}, {program.dtype}, trained: {program.is_trained}\n{program.source}")
    print({name: tuple(program.shapes[name]) for name in program.names})
    return program
