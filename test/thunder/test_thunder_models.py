"""Blocks under `thunder.jit` and a Hugging Face model under `thunderfx`, with only matmuls and attention left."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import thunder_executors
from benchmarks.blocks import GPT2Block, LlamaBlock, build, training_step
from benchmarks.measuring import mismatches
from fxfuser.runtime.emulator import record_traffic
from fxfuser.thunder import explain, fxfuser_ex

import thunder
from thunder.core.transforms import get_grad, put_grad
from thunder.dynamo import thunderfx
from thunder.executors.sdpaex import sdpa_ex
from thunder.extend import OperatorExecutor
from thunder.transforms.cudagraph import CUDAGraphTransform

from support import assert_traffic
from thunder_support import check_call, inside, jit, last_traces, outside

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
SOFTMAX = {"aten__softmax", "aten__softmax_backward_data"}
LAYER_NORM = {"aten_native_layer_norm", "aten_native_layer_norm_backward"}
HELD = {
    GPT2Block: {*LAYER_NORM, "aten_gelu", "aten_gelu_backward"},
    LlamaBlock: {"aten_mean_dim", "aten_rsqrt", "aten_cat", "aten_silu", "aten_silu_backward"},
}


def check_step(model, compiled, width=64):
    """Checks that the kernels ran and gave eager's result and gradients, and returns the report."""
    like = next(model.parameters())
    x, seed = (torch.randn(2, 16, width).to(like).requires_grad_(is_input) for is_input in (True, False))

    def wider():
        wide = copy.deepcopy(model).double()
        return training_step(wide, wide, x.detach().double().requires_grad_(), seed.double())

    with record_traffic() as launches:
        actual = training_step(model, compiled, x, seed)
    assert mismatches(actual, training_step(model, model, x, seed), wider) == []
    report = explain(compiled)
    assert report.kernels and not report.fallbacks, str(report)
    if like.is_cpu:
        assert_traffic(report, launches)
    return report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block", HELD)
@pytest.mark.slow
def test_a_block_trains(device, block, dtype):
    model = build(block, 64, 8, device, dtype)
    compiled = jit(model)
    check_step(model, compiled)
    assert set(inside(*last_traces(compiled))) >= HELD[block] | SOFTMAX
    assert outside(*last_traces(compiled)) == {"linear", "matmul"}


@pytest.mark.parametrize(
    ("block", "held", "kernels"), [(GPT2Block, {"layer_norm", "gelu"}, 5), (LlamaBlock, {"rsqrt", "silu", "cat"}, 6)]
)
@torch.no_grad()
@pytest.mark.slow
def test_a_block_infers(device, block, held, kernels):
    model, x = build(block, 64, 8, device, torch.float32).requires_grad_(False), torch.randn(2, 16, 64, device=device)
    compiled = jit(model)
    torch.testing.assert_close(compiled(x), model(x), **TOLERANCE)
    assert set(inside(*last_traces(compiled))) >= held
    assert outside(*last_traces(compiled)) == {"linear", "scaled_dot_product_attention"}
    # One is a copy of attention's result, unless that has its heads inside its tokens already.
    assert len(explain(compiled).kernels) in (kernels - 1, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("block", HELD)
@pytest.mark.parametrize("is_first", [True, False])
def test_beside_thunders_attention_executor(block, is_first):
    model = build(block, 256, 8, "cuda", torch.bfloat16)
    compiled = jit(model, *[fxfuser_ex] * is_first, sdpa_ex)
    check_step(model, compiled, width=256)
    attention = outside(*last_traces(compiled)) - {"linear", "matmul"}
    assert len(attention) == 2 and all(name.startswith("sdpafx") for name in attention)
    assert set(inside(*last_traces(compiled))) >= HELD[block]


@pytest.mark.gpu
@pytest.mark.parametrize("block", HELD)
def test_beside_thunders_cudnn_executor(block):
    pytest.importorskip("cudnn", reason="needs nvidia-cudnn-frontend")
    model = build(block, 256, 8, "cuda", torch.bfloat16)
    compiled = jit(model, "cudnn")
    check_step(model, compiled, width=256)
    assert outside(*last_traces(compiled)) == {"linear", "matmul", "cudnn_sdpa_fwd", "cudnn_sdpa_bwd"}


def test_cudnn_gets_a_contiguous_gradient():
    """Its symbols exist only beside a GPU, so a stand-in has the same name, and ignores strides too."""
    stand_in = OperatorExecutor("stand-in for cudnn")
    backward = stand_in.register_operator(
        "cudnn_sdpa_bwd", like=lambda g, *rest: g + 0, fn=lambda g, *rest: g.as_strided(g.shape, (g.shape[1], 1))
    )

    def with_gradient(x, memory_format):
        result = x + 0
        put_grad(x, backward(get_grad(result), None, None, None, None))
        return result

    stand_in.register_implementation(thunder.torch.clone, backward, grad_transform=with_gradient)
    check_call(jit(lambda x: x.clone().t(), stand_in), lambda x: x.clone().t(), torch.randn(3, 5, requires_grad=True))


@pytest.mark.gpu
def test_thunder_captures_regions_in_cuda_graphs():
    model = build(GPT2Block, 64, 8, "cuda", torch.float32)
    compiled = jit(model, transforms=[CUDAGraphTransform()])
    for _ in range(3):
        check_step(model, compiled)
    assert all(name.startswith("CUDAGraph") for name in outside(*last_traces(compiled)))


@pytest.mark.slow
def test_hugging_faces_llama_under_thunderfx(device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=97, use_cache=False, attn_implementation="eager")
    model = LlamaForCausalLM(config).to(device)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ids = torch.randint(97, (2, 12), device=device)
    # To make its own mask the model uses ops that thunderfx hands to Inductor, which would need a C++ compiler.
    mask = torch.full((2, 1, 12, 12), -1e9, device=device).triu(1)

    def step(run):
        output = run(ids, attention_mask=mask, labels=ids)
        return output.logits, output.loss, torch.autograd.grad(output.loss, [*model.parameters()])

    compiled = thunderfx(model, executors=[fxfuser_ex])
    with record_traffic() as launches:
        torch.testing.assert_close(step(compiled), step(model), **TOLERANCE)
    traces, report = compiled.last_traces + compiled.last_backward_traces, explain(compiled)
    loss = {"aten__log_softmax", "aten_nll_loss_backward"}
    assert set(inside(*traces)) >= {*HELD[LlamaBlock], *SOFTMAX, *loss, "aten_embedding"}
    assert outside(*traces) == {"linear", "matmul"}
    assert report.kernels and not report.fallbacks
    assert device == "cuda" or len(launches) == len(report.kernels)


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/thunder_mlp.py"))
    printed = capsys.readouterr().out
    assert "FxFuser1(" in printed and "left to PyTorch: nothing" in printed and "match eager's" in printed


@pytest.mark.slow
def test_the_benchmark_measures(monkeypatch, capsys):
    tiny = ["gpt2", "--device=cpu", "--tiny", "--rounds=1", "--without=torch", "--without=torch.compile"]
    monkeypatch.setattr(sys, "argv", ["thunder_executors", *tiny])
    thunder_executors.main()
    assert "| wall ms | eager | fxfuser |" in capsys.readouterr().out
