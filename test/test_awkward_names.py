"""Users' names and strings never become code: not in a kernel, nor in the function that launches it."""

import ast
import json
import re

import pytest
import torch

import fxfuser
from fxfuser.core.options import Options
from fxfuser.runtime.executable import Executable
from fxfuser.runtime.program import Call, Program, Ref

from support import check, check_calls

# Each would end a string, a comment, a format or a script element. "MARK" shows where one has leaked.
TEXTS = [
    "MARK'\"",
    "MARK\nraise SystemExit\n",
    "MARK\r'''\"\"\"\\",
    "MARK{0}{{script}}%s",
    "MARK</script><!--",
    "MARKé名\u2028",
]
# Keywords, builtins, primitives, and the names in our kernels and launching functions.
WORDS = "lambda None __debug__ __builtins__ min max load store thread block in0 out0 run arguments allocate s0 a0"


def sources(report):
    """Each function is written again, since the first one also waits for the kernels that were not cached."""
    functions = (Executable(graph.compiled.executable.program, Options()) for graph in report._graphs)
    return [each.source for each in (*report.kernels, *functions)]


def assert_no_text_in_code(report):
    assert report.kernels
    for source in sources(report):
        assert source.isascii() and "MARK" not in source, source
    for graph in report._graphs:
        constants = (n.value for n in ast.walk(ast.parse(graph.compiled.executable.source)) if type(n) is ast.Constant)
        assert not any(isinstance(constant, str) for constant in constants)


class Named(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = torch.nn.ModuleDict({name: torch.nn.PReLU() for name in names})
        self.weights = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.rand(4)) for name in names})
        self.state = torch.nn.Module()
        for name in names:
            self.state.register_buffer(name, torch.rand(4))

    def forward(self, x):
        for name, layer in self.layers.items():
            x = layer(x) * self.weights[name] + getattr(self.state, name)
        return x


def test_names_of_modules_parameters_and_buffers(device):
    plain, awkward = (Named(names).to(device) for names in ("abcdefghij", [*TEXTS, "lambda", "in0", "run", "0"]))
    reports = [
        check_calls(m, [[torch.randn(3, 4, device=device, requires_grad=True)]], False) for m in (plain, awkward)
    ]
    assert_no_text_in_code(reports[1])
    assert sources(reports[0]) == sources(reports[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_names_of_arguments_and_keys(device, dynamic):
    def fn(load, thread, in0, arguments, min, größe, table):
        return {key: value * load + thread - in0 * arguments.exp() + min * größe for key, value in table.items()}

    def draw():
        return torch.randn(3, 4, device=device)

    table = {key: draw() for key in (*TEXTS, *WORDS.split())}
    assert_no_text_in_code(check(fn, draw(), draw(), draw(), draw(), 3, 0.5, table, dynamic=dynamic, kernels=1))


LIBRARY = torch.library.Library("fxfuser_names", "FRAGMENT")
# Also names of ops that we lower or treat specially, which a user's op must not be taken for.
OP_NAMES = [
    *WORDS.split()[4:],
    "add",
    "cat",
    "getitem",
    "list",
    "tangents_1",
    "pointwise_mul",
    "_foreach_add",
    "sym_size",
]
for _step, _name in enumerate(OP_NAMES):
    LIBRARY.define(f"{_name}(Tensor x) -> Tensor")
    LIBRARY.impl(_name, lambda x, step=_step: x.flip(0) + step, "CompositeExplicitAutograd")
LIBRARY.define("tagged(Tensor x, str text, str[] more, *, str function, str hint, str self_) -> Tensor")
HEARD = []


def tagged(x, *texts, **named):
    HEARD.append((texts, named))
    return x + 1


LIBRARY.impl("tagged", tagged, "CompositeExplicitAutograd")


@pytest.mark.parametrize("dynamic", [False, True])
def test_names_of_custom_ops(device, dynamic):
    ops = [getattr(torch.ops.fxfuser_names, name).default for name in OP_NAMES]

    def fn(x):
        for op in ops:
            x = op(x) * -1
        return x[: min(len(x), 100)].sum(1)

    report = check(fn, torch.randn(3, 4, device=device), dynamic=dynamic, fallbacks=[str(op) for op in ops])
    assert_no_text_in_code(report)
    assert len(report.kernels) == len(ops)


@pytest.mark.parametrize("text", TEXTS)
def test_strings_reach_a_custom_op_unchanged(device, text):
    named = dict.fromkeys(("function", "hint", "self_"), text)

    def fn(x):
        return torch.ops.fxfuser_names.tagged(x * 2, text, [text, ""], **named).exp()

    assert_no_text_in_code(check(fn, torch.randn(4, device=device), kernels=2, fallbacks=None))
    assert HEARD[-1] == ((text, [text, ""]), named)


@pytest.mark.parametrize("text", [*TEXTS, *WORDS.split(), "", "1", "self", "function"])
def test_a_program_takes_any_text_as_a_name_a_keyword_or_a_value(text):
    """Torch's own code generation refuses some of these first, but other front ends need not."""

    def function(*args, **kwargs):
        return args, kwargs

    function.__name__ = text
    call = Call(f"{text} ", function, (Ref(text), Ref(f"{text}-"), text, {text: [text]}), {text: text})
    executable = Executable(Program((text,), {f"{text}-": 2}, (call,), (Ref(f"{text} "),)), Options(strict=True))
    assert executable.run([1]) == (((1, 2, text, {text: [text]}), {text: text}),)
    assert not any(type(n) is ast.Constant and type(n.value) is str for n in ast.walk(ast.parse(executable.source)))


@pytest.mark.parametrize("text", TEXTS)
def test_names_of_files_and_functions_stay_data_in_the_plan_page(text, tmp_path):
    script, scope = tmp_path / f"{text.replace('/', '')}.py", {}
    script.write_text(f"def fn(x):\n    return x.sin()  # {TEXTS[3]} {TEXTS[4]}\n", encoding="utf-8")
    exec(compile(script.read_text(encoding="utf-8"), str(script), "exec"), scope)
    scope["fn"].__name__ = text
    report = fxfuser.explain(scope["fn"], torch.ones(3))
    assert_no_text_in_code(report)
    report.save(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    before, data, after = re.split(r'<script id="data" type="application/json">(.*?)</script>', page, flags=re.DOTALL)
    assert "MARK" not in before + after and "<" not in data
    lines = json.loads(data)["graphs"][0]["partitions"][0]["lines"]
    # Torch records a stack as lines of text, in which a file name of several lines cannot be found again.
    assert lines == ([] if "\n" in text else [[str(script), 2, f"return x.sin()  # {TEXTS[3]} {TEXTS[4]}"]])
