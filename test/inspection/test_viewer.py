"""The plan page, in headless Chromium."""

import os
import shutil
import time

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fxfuser
from fxfuser.inspection.description import byte_count
from fxfuser.inspection.profiling.findings import WallTime
from fxfuser.inspection.viewer.collapsing import find_folds

from profile_support import profile_on_a_made_up_gpu

LAPTOP = {"width": 1366, "height": 700}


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
    page, events, path = browser.new_page(viewport=LAPTOP), [], tmp_path / "plan.html"
    page.set_default_timeout(10_000)
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: events.append(dialog) or dialog.dismiss())
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))

    def open_report(report, tab=None):
        report.save(path)
        page.goto(path.as_uri())
        if tab:
            open_tab(page, tab)
        return page

    yield open_report
    page.close()
    assert events == []


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def fork(x, w):
    wave = x.sin()
    shared = wave.view(10, 6)
    return shared.t(), shared.cos() @ w


def test_partitions_are_coloured_clones_marked_and_kernels_open_on_a_click(show):
    report = fxfuser.explain(fork, torch.ones(6, 10), torch.ones(6, 3))
    page = show(report, "Graph")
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

    page = show(fxfuser.explain(fn, torch.ones(3)), "Graph")
    assert "torch._dynamo.graph_break()" in page.locator("#details .summary").inner_text()
    page.locator(".partition.call").press("Enter")
    page.locator("button.subgraph", has_text="graph 0.2 (false branch)").click()
    assert page.locator(".partition.kernel .node", has_text="cos").count() == 1
    assert page.locator("#graph").input_value() == "2"


def test_each_graph_can_be_chosen(show):
    page = show(fxfuser.explain(lambda x: x.sin(), torch.ones(3, requires_grad=True)), "Graph")
    page.select_option("#graph", label="graph 1 (backward)")
    assert page.locator(".partition.kernel .node", has_text="cos").count() == 1


@pytest.mark.parametrize("fn", [lambda: 3, lambda: torch.ones(0)])
def test_a_report_without_kernels(show, fn):
    assert "kernel launches: 0" in show(fxfuser.explain(fn)).locator("#details").inner_text()


def test_source_text_is_shown_and_never_run(show, tmp_path):
    markup = "</script><img src=x onerror=alert(1)><!-- {{script}} &amp;"
    script = tmp_path / "<i>model.py"
    script.write_text(f"def fn(x):\n    return x.sin()  # {markup}\n")
    scope = {}
    exec(compile(script.read_text(), str(script), "exec"), scope)
    report = fxfuser.profile(scope["fn"], torch.ones(3))
    page = show(report)
    assert markup in page.text_content("#cost-table") and markup in page.text_content("#tensor-table")
    open_tab(page, "Graph")
    page.locator(".partition.kernel .title").click()
    assert all(text in page.locator("#details").inner_text() for text in (markup, "<i>model.py:2"))
    assert page.locator("img, i").count() == 0

    page.goto("about:blank")
    page.set_content(report._repr_html_())  # As a notebook shows it.
    page.frame_locator("iframe").locator("#cost-table tbody tr", has_text=markup).wait_for()
    assert page.locator("img, i").count() == 0


def linear(x, w):
    return x @ w


def step(x, w):
    for _ in range(8):
        x = linear(x, w).tanh()
    return x.erf().sum(0)


@pytest.fixture
def measured(monkeypatch):
    def times(name):
        return 900 if "erf" in name else 30 if name == "aten::mm" else 10

    x, w = torch.ones(128, 32), torch.ones(32, 32)
    return profile_on_a_made_up_gpu(monkeypatch, step, x, w, times=times, wall=WallTime(1300, 200))


def names_in(page, table="#cost-table"):
    return page.locator(f"{table} tbody tr:visible b").all_text_contents()


def test_the_table_sorts_searches_and_leads_to_source_graph_and_memory(show, measured):
    page, slow = show(measured), measured.kernels[-1]
    assert names_in(page) == [slow.name, "aten.mm", "pointwise_tanh"]
    assert "The GPU works for 1.21 ms" in page.inner_text("#headline") and "is slow" in page.inner_text("#advice")
    page.get_by_role("button", name="calls").click()
    assert names_in(page) == ["aten.mm", "pointwise_tanh", slow.name]
    page.get_by_role("button", name="calls").click()
    assert names_in(page) == [slow.name, "pointwise_tanh", "aten.mm"]
    searches = {"aten.tanh": [slow.name, "pointwise_tanh"], "MM linear(x,": ["aten.mm"], "nothing": []}
    for words, names in (searches | {"(": names_in(page), "viewer.py x.erf()": [slow.name]}).items():
        page.fill("#search", words)
        assert names_in(page) == names

    page.locator("#cost-table tbody tr:visible").click()
    assert page.text_content("#source") == slow.source and page.inner_text("#source .token-keyword") == "def"
    page.click("#reveal")
    assert slow.name in page.locator(".partition.selected").text_content() and page.is_visible(".partition.selected")

    open_tab(page, "Memory")
    assert page.text_content("#peak") == f"peak {byte_count(measured.memory.peak_bytes)}"
    assert names_in(page, "#tensor-table") == [each.name for each in measured.memory.tensors]
    page.hover("#chart", position={"x": 74, "y": 100})
    assert page.inner_text("#reading") == "20.0 KiB at the start"


def test_the_graph_opens_fitted_and_pans_zooms_and_takes_colours(show, measured):
    page = show(measured, "Graph")

    def box():
        return page.locator("#picture").bounding_box()

    room, fitted = page.locator("#canvas").bounding_box(), box()
    for start, length in (("x", "width"), ("y", "height")):
        assert room[start] <= fitted[start] and fitted[start] + fitted[length] <= room[start] + room[length]
    page.keyboard.press("ArrowRight")
    assert box()["x"] == pytest.approx(fitted["x"] - 80)
    page.keyboard.press("+")
    assert box()["width"] == pytest.approx(1.25 * fitted["width"], rel=0.01)
    page.keyboard.press("0")
    page.mouse.move(20, 300)
    page.mouse.down()
    page.mouse.move(70, 330)
    page.mouse.up()
    assert (box()["x"], box()["y"]) == pytest.approx((fitted["x"] + 50, fitted["y"] + 30))
    page.mouse.wheel(0, 500)
    page.wait_for_function(f"() => picture.getBoundingClientRect().width < {0.9 * fitted['width']}")

    page.select_option("#colour", "time")
    green = "box => Number(getComputedStyle(box).fill.split(',')[1])"
    shades = [
        page.locator(f".partition:has-text('{name}') > rect").first.evaluate(green) for name in ("erf", "mm", "tanh")
    ]
    assert shades[0] < shades[1] < shades[2]


@pytest.mark.slow
def test_gpt2_in_training_opens_at_once_with_readable_labels(show):
    config = GPT2Config(n_layer=12, n_embd=64, n_head=2, vocab_size=500, bos_token_id=0, eos_token_id=0)
    model, ids = GPT2LMHeadModel(config), torch.ones(2, 32, dtype=torch.long)
    model.loss_type = "ForCausalLM"
    page = show(fxfuser.profile(lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss, ids))
    start = time.perf_counter()
    page.reload()
    rows = page.locator("#cost-table tbody tr").evaluate_all("rows => rows.map(r => r.getBoundingClientRect().bottom)")
    assert time.perf_counter() - start < 2 and sum(0 < bottom <= LAPTOP["height"] for bottom in rows) >= 10
    open_tab(page, "Graph")
    for graph in ("graph 0 (forward)", "graph 1 (backward)"):
        page.select_option("#graph", label=graph)
        heights = page.locator(".partition text").evaluate_all("all => all.map(t => t.getBoundingClientRect().height)")
        assert len(heights) > 10 and min(heights) >= 11


@pytest.mark.slow
@torch.no_grad()
def test_all_twelve_layers_of_gpt2_fold_and_can_be_stepped_through(show):
    config = GPT2Config(n_layer=12, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    report = fxfuser.explain(GPT2LMHeadModel(config).eval(), torch.ones(1, 6, dtype=torch.long))
    page, seen = show(report, "Graph"), set()
    for _ in range(12):
        visible = page.locator(".partition").evaluate_all("groups => groups.map(g => Number(g.dataset.number))")
        assert len(visible) < len(report.partitions) / 4
        seen.update(visible)
        if (later := page.locator(".fold", has_text="later")).count():
            later.first.click()
    assert seen == {k for k, partition in enumerate(report.partitions) if partition.kind != "meta"}


def test_repeats_fold_and_a_long_plan_without_any_is_paged():
    assert find_folds("xabcabcabcy", [5] * 11) == [[(1, 4), (4, 7), (7, 10)]]
    assert find_folds("xabcy", [5] * 5) == []
    (pages,) = find_folds(range(300), [10] * 300)
    assert (pages[0][0], pages[-1][1]) == (0, 300) and max(stop - start for start, stop in pages) <= 20
