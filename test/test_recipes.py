"""The recipes of docs/from-inductor.md, run as they are printed, beside the same code with no compiler."""

import copy
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuser
from fxfuser.frontend import aot
from fxfuser.inspection.report import Report

PAGE = (Path(__file__).parents[1] / "docs/from-inductor.md").read_text()
RECIPES = dict(re.findall(r"^### (.*?)\n.*?```python\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))


def llama(device):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=40, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config).to(device)


def trainer(device, folder):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Trainer moves the model to the GPU")
    dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(40, (16, 6))]
    return {"model": llama(device), "dataset": dataset, "output_dir": folder}, lambda after: after["model"].state_dict()


def generate(device, folder):
    return {"model": llama(device).eval(), "prompt": torch.randint(40, (1, 5), device=device)}, lambda after: after[
        "tokens"
    ]


def peft(device, folder):
    def gradients(after):
        return {name: p.grad for name, p in after["model"].named_parameters() if p.requires_grad}

    return {"model": llama(device).train(), "batch": torch.randint(40, (2, 6), device=device)}, gradients


def diffusion(device, folder):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(4, **blocks, layers_per_block=1, norm_num_groups=2, add_attention=False)
    scheduler = diffusers.DDIMScheduler(num_train_timesteps=20)
    return {"pipeline": diffusers.DDIMPipeline(unet, scheduler).to(device)}, lambda after: after["images"]


def lightning(device, folder):
    from lightning import LightningModule

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Trainer moves the model to the GPU")

    class Regression(LightningModule):
        def training_step(self, batch):
            loss = F.mse_loss(self.network(batch), batch)
            torch.compiler.disable(self.log)("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Regression()
    module.network = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    loader = torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=4)
    return {"module": module, "loader": loader, "output_dir": folder}, lambda after: after["module"].state_dict()


def torchao(device, folder):
    model = nn.Sequential(nn.Linear(128, 32, bias=False)).to(device, torch.bfloat16)
    return {"model": model, "x": torch.randn(2, 128).to(device, torch.bfloat16)}, lambda after: after["y"]


SETUPS = {
    "Hugging Face `Trainer`": trainer,
    "`generate` with a static cache": generate,
    "peft": peft,
    "diffusers": diffusion,
    "Lightning": lightning,
    "torchao": torchao,
}


def test_each_recipe_has_a_setup():
    assert RECIPES.keys() == SETUPS.keys()


@pytest.mark.parametrize("title", SETUPS, ids=[setup.__name__ for setup in SETUPS.values()])
def test_a_recipe_runs_our_kernels_and_gives_eagers_results(title, device, tmp_path, monkeypatch):
    graphs, compile_graph = [], aot.compile_graph
    monkeypatch.setattr(aot, "compile_graph", lambda *args: graphs.append(compile_graph(*args)) or graphs[-1])
    variables, outcome = SETUPS[title](device, str(tmp_path))

    def run(stance):
        after = copy.deepcopy(variables) | {"torch": torch}
        torch.manual_seed(0)
        with torch.compiler.set_stance(stance):
            exec(RECIPES[title], after)
        return outcome(after)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), warnings.catch_warnings():
        warnings.simplefilter("error" if device == "cuda" else "ignore", fxfuser.ModeWarning)  # CUDA graphs are used.
        torch.testing.assert_close(run("default"), run("force_eager"))
    report = Report(graphs)
    assert report.kernels
    assert title != "torchao" or not report.fallbacks, str(report)
