"""The plan page, in headless Chromium."""

import os
import shutil

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fxfuser
from fxfuser.inspection.viewer.collapsing import find_folds


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The page may raise no error, open no dialog and fetch nothing."""
    page, events, path = browser.new_page(), [], tmp_path / "plan.html"
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: events.append(dialog) or dialog.dismiss())
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))

    def open_report(report):
        report.save(path)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert events == []


def fork(x, w):
    wave = x.sin()
    shared = wave.view(10, 6)
    return shared.t(), shared.cos() @ w


def test_partitions_are_coloured_clones_marked_and_kernels_open_on_a_click(show):
    report = fxfuser.explain(fork, torch.ones(6, 10), torch.ones(6, 3))
    page = show(report)
    fills = page.locator(".partition > rect").evaluate_all("boxes => boxes.map(box => getComputedStyle(box).fill)")
    assert len(set(fills)) == len(report.partitions) == 3
    assert page.locator(".node.clone text:not(.detail)").all_text_contents() == ["view (clone)"] * 2

    page.locator(".partition.kernel .node", has_text="cos").click()
    assert page.locator("#source").text_content() == report.kernels[0].source
    details = page.locator("#details").inner_text()
    assert all(text in details for text in ("240 B", "480 B", "test_viewer.py:", "wave = x.sin()"))
    page.locator(".partition.aten").press("Enter")
    assert "not lowered: it is not in the op table" in page.locator("#details").inner_text()


def test_a_call_leads_to_its_subgraphs_and_the_summary_has_the_graph_breaks(show):
    def fn(x):
        torch._dynamo.graph_break()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    page = show(fxfuser.explain(fn, torch.ones(3)))
    assert "torch._dynamo.graph_break()" in page.locator("#details .summary").inner_text()
    page.locator(".partition.call").press("Enter")
    page.locator("button.subgraph", has_text="graph 0.2 (false branch)").click()
    assert page.locator(".partition.kernel .node", has_text="cos").count() == 1
    assert page.locator("#graph").input_value() == "2"


def test_each_graph_can_be_chosen(show):
    page = show(fxfuser.explain(lambda x: x.sin(), torch.ones(3, requires_grad=True)))
    page.select_option("#graph", label="graph 1 (backward)")
    assert page.locator(".partition.kernel .node", has_text="cos").count() == 1


@pytest.mark.parametrize("fn", [lambda: 3, lambda: torch.ones(0)])
def test_a_report_without_kernels(show, fn):
    assert "kernel launches: 0" in show(fxfuser.explain(fn)).locator("#details").inner_text()


def test_source_text_is_shown_and_never_run(show, tmp_path):
    markup = "</script><img src=x onerror=alert(1)><!-- {{script}} &amp;"
    script = tmp_path / "<b>model.py"
    script.write_text(f"def fn(x):\n    return x.sin()  # {markup}\n")
    scope = {}
    exec(compile(script.read_text(), str(script), "exec"), scope)
    page = show(fxfuser.explain(scope["fn"], torch.ones(3)))
    page.locator(".partition.kernel .title").click()
    assert all(text in page.locator("#details").inner_text() for text in (markup, "<b>model.py:2"))
    assert page.locator("img, b").count() == 0


@pytest.mark.slow
@torch.no_grad()
def test_all_twelve_layers_of_gpt2_fold_and_can_be_stepped_through(show):
    config = GPT2Config(n_layer=12, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    report = fxfuser.explain(GPT2LMHeadModel(config).eval(), torch.ones(1, 6, dtype=torch.long))
    page, seen = show(report), set()
    for _ in range(12):
        visible = page.locator(".partition").evaluate_all("groups => groups.map(g => Number(g.dataset.number))")
        assert len(visible) < len(report.partitions) / 4
        seen.update(visible)
        if (later := page.locator(".fold", has_text="later")).count():
            later.first.click()
    assert seen == set(range(len(report.partitions)))


def test_repeats_fold_and_a_long_plan_without_any_is_paged():
    assert find_folds("xabcabcabcy", [5] * 11) == [[(1, 4), (4, 7), (7, 10)]]
    assert find_folds("xabcy", [5] * 5) == []
    (pages,) = find_folds(range(300), [10] * 300)
    assert (pages[0][0], pages[-1][1]) == (0, 300) and max(stop - start for start, stop in pages) <= 20
