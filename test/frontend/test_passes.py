"""What shows the passes at work: the `fxfuser` logger, and the graphs that `dump` writes."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch

from fxfuser.core.passes import Pass, PassRunner, Snapshot
from fxfuser.frontend.passes import DYNAMO_PASSES, JOINT_PASSES
from fxfuser.rewrites.passes import ATEN_PASSES

from support import logging_backend, plan_of

STAGES = {"dynamo": DYNAMO_PASSES, "joint": JOINT_PASSES, "aten": ATEN_PASSES}


@pytest.fixture
def logged():
    """Gives the messages so far, of a level or above."""
    logger, handler = logging.getLogger("fxfuser"), BufferingHandler(1 << 30)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield lambda least: [record.getMessage() for record in handler.buffer if record.levelno >= least]
    logger.removeHandler(handler)
    logger.setLevel(level)


def twice(x, w):
    return (x.sin() + x.sin()) @ w


def arguments(requires_grad=False):
    return torch.ones(2, 3, requires_grad=requires_grad), torch.ones(3, 3)


def test_a_runner_edits_or_replaces_its_subject_and_skips_what_is_disabled():
    def append(items):
        items.append(1)

    def double(items):
        return items * 2

    def clear(items):
        items.clear()

    runner = PassRunner({"clear"}, [])
    assert runner.run("lists", [Pass(append), Pass(clear), Pass(double)], [0]) == [0, 1, 0, 1]
    assert runner.snapshots == [Snapshot("lists", "append", "[0, 1]"), Snapshot("lists", "double", "[0, 1, 0, 1]")]


def test_the_log_shows_each_pass_in_order_and_the_decisions(logged):
    torch.compile(twice, backend="fxfuser", options={"disable": "pad_matmuls"})(*arguments(requires_grad=True))
    steps = [message.split()[:3] for message in logged(logging.DEBUG) if message.split(":")[0] in STAGES]
    assert steps == [
        [f"{stage}:", each.name, "is" if each.name == "pad_matmuls" else "took"]
        for stage in (*STAGES, "aten")  # The backward is compiled with its forward.
        for each in STAGES[stage]
    ]
    assert {
        "disabled: pad_matmuls",
        "mm (aten.mm.default) is left to PyTorch: it is not in the op table",
    } <= set(logged(logging.INFO))
    assert "sin_1 is a duplicate of sin" in logged(logging.DEBUG)


@pytest.mark.parametrize(
    ("fn", "shapes", "message"),
    [
        (torch.mm, [(4096, 1024), (1024, 30522)], "mm is padded: M by 0, K by 0 and N by 6"),
        (torch.mm, [(4, 8), (8, 3)], "mm is not padded: its rows are not aligned, but it is too small"),
        (
            lambda *xs: torch._foreach_neg(xs),
            [(4,), ((4,), torch.float32)],
            "_foreach_neg is not batched: members differ in dtype",
        ),
    ],
)
def test_the_log_says_what_a_rewrite_did_or_why_not(fn, shapes, message, logged):
    plan_of(fn, *shapes, dtype=torch.bfloat16)
    assert any(line.startswith(message) for line in logged(logging.INFO)), logged(logging.INFO)


def test_logging_adds_no_guard(logged):
    ran = []
    compiled = torch.compile(twice, backend=logging_backend(ran), dynamic=True)
    for rows in (4, 5):
        compiled(torch.ones(rows, 3), torch.ones(3, 3))
    assert logged(logging.DEBUG) and ran[0] is ran[1]


def test_dump_writes_the_graph_after_each_pass(tmp_path):
    torch.compile(twice, backend="fxfuser", options={"dump": tmp_path})(*arguments(requires_grad=True)).sum().backward()
    steps = [f"{stage}_{name}" for stage, passes in STAGES.items() for name in ("input", *(p.name for p in passes))]
    forward, backward = (sorted((tmp_path / "passes" / f"graph_{k}").iterdir()) for k in (0, 1))
    for files in (forward, backward):
        assert [file.name for file in files[: len(steps)]] == [f"{k:02}_{step}.txt" for k, step in enumerate(steps)]
    merge = steps.index("joint_merge_duplicates")
    assert [forward[k].read_text().count("aten.sin.default") for k in (merge - 1, merge)] == [2, 1]
    assert ["aten.cos.default" in files[len(steps) - 1].read_text() for files in (forward, backward)] == [False, True]


def test_dump_expands_a_tilde_and_overwrites_no_snapshot(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plans" / "passes" / "graph_0").mkdir(parents=True)
    torch.compile(twice, backend="fxfuser", options={"dump": "~/plans"})(*arguments())
    assert sorted(path.name for path in (tmp_path / "plans").iterdir()) == ["graph_1.html", "graph_1.txt", "passes"]
    assert not (tmp_path / "~").exists()


def test_without_dump_no_graph_is_printed(monkeypatch):
    for name in ("frontend.aot.module_text", "frontend.min_cut.graph_text", "rewrites.passes.graph_text"):
        monkeypatch.setattr(f"fxfuser.{name}", lambda graph: pytest.fail("a graph was printed"))
    ran = []
    torch.compile(twice, backend=logging_backend(ran))(*arguments(requires_grad=True))
    assert [graph.snapshots for graph in ran] == [()]
