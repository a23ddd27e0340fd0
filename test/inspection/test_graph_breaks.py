"""`explain` shows where Dynamo broke the graph, and what ran outside any graph."""

import torch

import fxfuser


def test_a_break_has_dynamos_reason_and_the_users_line():
    def helper(x):
        return x.cos() if x.sum() > 0 else x

    report = fxfuser.explain(lambda x: helper(x.exp()) + 1, torch.ones(4))
    (found,) = report.graph_breaks
    assert found.reason.startswith("Data-dependent branching") and not found.skipped
    assert found.line.file == __file__ and found.line.code == "return x.cos() if x.sum() > 0 else x"
    assert f"graph breaks: 1\n  {found.line}\n    - {found.reason}" in str(report) and report.kernels


def test_the_ops_of_a_skipped_function_are_counted_by_line():
    def layers(x):
        for _ in range(3):
            x = (x @ x).t()
            torch._dynamo.graph_break()
        return x

    report = fxfuser.explain(lambda x: layers(x @ x).sin(), torch.eye(4))
    assert report.fallbacks == ["aten.mm.default"]
    assert [(op.op, op.line.code) for op in report.eager_ops] == [("aten.mm.default", "x = (x @ x).t()")] * 3
    (found,) = report.graph_breaks
    assert [name.rpartition(".")[2] for name in found.skipped] == ["layers"]
    assert "outside any graph: 3 x aten.mm.default" in report.summary()


def test_a_function_with_no_graph_says_why():
    def fn(x):
        try:
            return print(x.neg())
        finally:
            pass

    text = str(fxfuser.explain(fn, torch.ones(1)))
    assert text.startswith("no graph was compiled\noutside any graph: ") and "`print`" in text


def test_a_compiled_backward_is_not_outside():
    def step(x):
        (x @ x).sum().backward()

    report = fxfuser.explain(step, torch.ones(2, 2, requires_grad=True))
    assert report.fallbacks == ["aten.mm.default"] * 3 and not [op for op in report.eager_ops if "mm" in op.op]


def test_a_whole_graph_has_neither():
    report = fxfuser.explain(lambda x: (x @ x).sin(), torch.ones(2, 2))
    assert not report.graph_breaks and not report.eager_ops and "graph" not in report.summary()
