"""The benchmarks, at sizes that the emulator can run."""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import kernels
from benchmarks.floors import work_of
from benchmarks.measuring import mismatches, times_between_markers, without_overlaps
from benchmarks.networks import NETWORKS, Network, build
from benchmarks.workloads import WORKLOADS
from fxfuser.inspection.report import Report

from support import logging_backend

ROOT = Path(__file__).parents[1]


def run(module, *arguments, **variables):
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "FXFUSER_CHECK_BOUNDS": "",
        "FXFUSER_VERIFY": "0",
        **variables,
    }
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_the_kernel_benchmark_measures_and_its_results_can_be_shown_later(tmp_path):
    saved, chart = tmp_path / "kernels.json", tmp_path / "kernels.svg"
    tiny = ["--device", "cpu", "--rows", 4, "--rounds", 1, "--calls", 1, "--without", "inductor"]
    measured = run("kernels", "rmsnorm_train", "sweep/softmax/bf16/127", *tiny, "--json", saved)
    assert measured.returncode == 0, measured.stdout + measured.stderr
    results = json.loads(saved.read_text())
    assert [*results["cases"]["rmsnorm_train"]["microseconds"]] == ["eager", "fxfuser", "dynamic", "floor"]

    results["cases"]["rmsnorm_train"].update(microseconds={"eager": 90, "inductor": 30, "fxfuser": 20, "floor": 10})
    assert len(results["cases"]["rmsnorm_train"]["estimates"]) == 2
    results["cases"]["rmsnorm_train"].update(estimates={"row": 15}, kernels={"fxfuser": {"row": 20}})
    results["cases"]["sweep/softmax/bf16/127"]["wrong"] = ["planted"]
    saved.write_text(json.dumps(results))
    shown = run("kernels", "--load", saved, "--chart", chart)
    assert "| geometric mean | 90.0 | 30.0 | 20.0 | 10.0 | 1.50 |" in shown.stdout
    assert "within a factor of 1.33" in shown.stdout and "| rmsnorm_train: row | 15 | 20 |" in shown.stdout
    assert "WRONG: sweep/softmax/bf16/127: planted" in shown.stdout and shown.returncode == 1
    assert "rmsnorm_train" in chart.read_text() and "softmax bf16" in chart.read_text()


@pytest.mark.slow
def test_the_model_benchmark_measures_and_its_results_can_be_shown_later(tmp_path):
    saved, chart = tmp_path / "models.json", tmp_path / "models.svg"
    tiny = ["--device", "cpu", "--tiny", "--rounds", 1, "--without", "inductor"]
    measured = run("models", "graph_network_train", *tiny, "--json", saved)
    assert measured.returncode == 0, measured.stdout + measured.stderr
    results = json.loads(saved.read_text())
    model = results["models"]["graph_network_train"]
    assert model["problems"] == {"fxfuser": []} and "aten.mm.default" in model["left_to_pytorch"]

    model["wall_ms"] = {"eager": 40, "inductor": 25, "fxfuser": 20}
    model["kernel_us"] = {
        "eager": {"nvjet_tst": 9000},
        "inductor": {"nvjet_tst": 2000, "triton_poi_fused_convolution_0": 4000},
        "fxfuser": {"nvjet_tst": 2000, model["our_kernels"][0]: 1000, "at::native::sort": 1000},
    }
    model["problems"]["fxfuser"] = ["planted"]
    saved.write_text(json.dumps(results))
    shown = run("models", "--load", saved, "--chart", chart, "--top", 1)
    assert "| graph_network_train | 1.50 | 9 / 6 / 4 | 40 / 25 / 20 |" in shown.stdout
    assert "| graph_network_train | 2.00 / 2.00 |  |  | 0.00 / 1.00 | 4.00 / 1.00 |" in shown.stdout
    assert "WRONG: graph_network_train, 1 tensors: planted" in shown.stdout and shown.returncode == 1
    assert "device time" in chart.read_text()


# Torch itself runs neither a Triton kernel nor the backward of `flex_attention` on a CPU.
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NETWORKS.keys() - {"triton_cache_write", "flex_window_train"}))
def test_each_network_gives_eagers_results_when_tiny(name):
    @functools.cache
    def wider():
        wide = build(name, "cpu", tiny=True).widened()
        return wide.observe(wide.fn)

    network, ran = build(name, "cpu", tiny=True), []
    ours = network.observe(torch.compile(network.fn, backend=logging_backend(ran)))
    assert mismatches(ours, network.observe(network.fn), wider, torch.finfo(network.dtype).eps / 2) == []
    assert Report(ran).kernels


@pytest.mark.slow
def test_first_calls_are_timed_cold_and_warm():
    measured = run("first_calls", "graph_network_train", "--device", "cpu", "--tiny", "--without", "inductor")
    assert re.search(r"\| graph_network_train (\| [\d.]+ \([\d.]+\) ){2}\|", measured.stdout), measured.stderr


@pytest.mark.parametrize(
    ("name", "per_row", "fixed"),
    [
        ("swiglu_train", 8 * 8192, 0),
        ("rmsnorm_train", 5 * 8192, 3 * 8192),
        ("adamw_step", 7 * 8192, 0),
        ("masked_where_with_slice", 2 * 16384 + 256, 0),
        ("qkv_split_rope", 2 * 10240 + 128, 0),
    ],
)
def test_the_floor_reads_and_writes_each_tensor_once(name, per_row, fixed):
    options = argparse.Namespace(device="cpu", rounds=1, calls=1)
    assert kernels.check_and_time(WORKLOADS[name]("cpu", 8), {}, options)["floor_bytes"] == 8 * per_row + fixed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_check_sees_one_wrong_element_among_tiny_ones(dtype):
    exact = torch.randn(2, 1 << 18, dtype=torch.float64).softmax(-1)
    eagers, wider = {"y": exact.to(dtype)}, lambda: {"y": exact}
    assert mismatches({"y": exact.to(dtype)}, eagers, wider) == []
    for wrong in (exact.max() / 8, torch.nan):
        ours = exact.to(dtype)
        ours[1, -1] += wrong
        assert "y is off by" in mismatches({"y": ours}, eagers, wider)[0]


def test_time_in_which_two_kernels_run_counts_once():
    spans = [(0, 10, "a"), (4, 15, "early"), (5, 12, "hidden"), (20, 23, "b")]
    assert without_overlaps(spans) == [("a", 10), ("early", 5), ("hidden", 0), ("b", 3)]


def test_a_floor_counts_the_multiplies_of_each_pass_and_no_table():
    net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Conv1d(3, 2, 1), torch.nn.Linear(4, 5))
    net[0].weight.requires_grad_(False)
    network = Network(lambda ids: net(ids).sum(), (torch.zeros(7, 3, dtype=torch.int64),), net, trains=True)
    assert work_of(network) == (2 * (7 * 4 * 6 * 2 + 7 * 2 * 20 * 3), 4 * (6 + 20))


@pytest.mark.slow
def test_generate_is_checked_and_timed():
    tiny = ["--device", "cpu", "--tiny", "--tokens", 2, "--rounds", 1, "--without", "inductor"]
    measured = run("generate", *tiny)
    assert re.search(r"\| fxfuser \| \d+ \|", measured.stdout) and "6 kernels" in measured.stdout, measured.stderr


def test_device_times_are_split_at_markers_and_survive_a_lost_event():
    events = [("a", 2.0)] * 9 + [("b", 1.0)] * 20 + [("marker", 1.0)] + [("a", 5.0)] * 10 + [("marker", 1.0)]
    assert times_between_markers(events, 10) == [{"a": 2.0, "b": 2.0}, {"a": 5.0}]


@pytest.mark.parametrize(
    ("module", "variable"),
    [
        ("kernels", "FXFUSER_CHECK_BOUNDS"),
        pytest.param("models", "FXFUSER_CHECK_BOUNDS", marks=pytest.mark.slow),
        pytest.param("calls", "FXFUSER_VERIFY", marks=pytest.mark.slow),
    ],
)
def test_nothing_is_timed_with_a_debugging_option_on(module, variable):
    refused = run(module, *["--device", "cpu"] * (module != "calls"), **{variable: "1"})
    assert refused.returncode == 1 and f"{variable} is set" in refused.stderr and not refused.stdout


@pytest.mark.slow
def test_the_matmul_benchmark_measures_and_its_results_can_be_shown_later(tmp_path):
    saved = tmp_path / "matmuls.json"
    tiny = ["--device", "cpu", "--shapes", "32x256", "--rounds", 1, "--calls", 1, "--without", "inductor", "cusparselt"]
    measured = run("matmuls", *tiny, "--rows", 1, 600, "--jobs", 1, "--json", saved)
    assert measured.returncode == 0, measured.stdout + measured.stderr
    results = json.loads(saved.read_text())
    assert [case["routes"]["fxfuser"] for case in results["cases"]] == ["kernel"] * 3 + ["library"] * 3

    results["cases"][0].update(microseconds={"fxfuser": 20, "cublas": 35}, wrong=["planted"])
    saved.write_text(json.dumps(results))
    shown = run("matmuls", "--load", saved)
    assert "| 1 | 20.0 kernel | 35.0 (1.75) |" in shown.stdout
    assert "WRONG: int8 32x256, 1 rows: planted" in shown.stdout and shown.returncode == 1


@pytest.mark.slow
def test_the_mlp_benchmark_measures_and_its_results_can_be_shown_later(tmp_path):
    saved, layer, mlp = tmp_path / "mlps.json", "tanh_gelu_saved_8192x3072x768", "mlp_swiglu_symbolic_6144x1024x3072"
    tiny = ["--device", "cpu", "--rounds", 1, "--calls", 1, "--without", "inductor", "tuned"]
    measured = run("mlps", layer, mlp, *tiny, "--json", saved)
    assert measured.returncode == 0, measured.stdout + measured.stderr
    results = json.loads(saved.read_text())
    assert [*results["rows"][layer]["microseconds"]] == ["cublas", "fxfuser", "disabled"]

    times, kernels = {"fxfuser": 20, "inductor": 25}, {"fxfuser": {"wgmma_silu": 12, "nvjet_tst": 8}}
    results["rows"][mlp].update(microseconds=times, kernels=kernels, wrong=["planted"])
    saved.write_text(json.dumps(results))
    shown = run("mlps", "--load", saved)
    assert f"| {mlp} | 20.0 | 25.0 (1.25) | 1 |\n| geometric mean | 20.0 | 25.0 (1.25) |" in shown.stdout
    assert f"WRONG: {mlp}: planted" in shown.stdout and shown.returncode == 1


@pytest.mark.slow
def test_the_attention_benchmark_shows_speeds_rates_and_what_was_wrong(tmp_path):
    times = {"fxfuser": (100, 400), "inductor": (150, 500), "cudnn": (80, 200)}
    row = {label: dict(zip(("forward", "backward"), pair, strict=True)) for label, pair in times.items()}
    rows = [{"row": ["causal", 64, 1024], "microseconds": row, "wrong": ["planted"]}]
    (saved := tmp_path / "attention.json").write_text(json.dumps({"machine": "a GPU", "rows": rows}))
    shown = run("attention", "--load", saved)
    assert "| causal_64x1024 | 100 / 400 | 150 / 500 | 1.50 / 1.25 | 344 / 215 | 429 / 429 |" in shown.stdout
    assert "WRONG: causal_64x1024: planted" in shown.stdout and shown.returncode == 1
