"""Compiles a model once, and runs it in another process that has no compiler and no cache.

python examples/deploy.py build folder
python examples/deploy.py run folder
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import nn

import fxfuser  # noqa: F401  Torch would import it by itself, but within the time that `run` reports.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 1024 if DEVICE == "cuda" else 16


def new_model():
    layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, 10)
    return nn.Sequential(*layers).to(DEVICE).eval()


def predict(model, x):
    """The model is an argument, so the saved function holds no weights."""
    return model(x).softmax(-1)


def build(folder):
    model, x = new_model(), torch.randn(64, WIDTH, device=DEVICE)
    torch._dynamo.config.enable_aot_compile = True  # Torch 2.11 needs this.
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(predict, backend="fxfuser", fullgraph=True).aot_compile(((model, x), {}))
    folder.mkdir(parents=True, exist_ok=True)
    compiled.save_compiled_function(str(folder / "predict.bin"))
    torch.save(model.state_dict(), folder / "weights.pt")
    print(f"saved {(folder / 'predict.bin').stat().st_size >> 10} KiB")


def run(folder):
    model, x = new_model(), torch.randn(37, WIDTH, device=DEVICE)
    model.load_state_dict(torch.load(folder / "weights.pt"))
    expected, start = predict(model, x), time.perf_counter()
    with open(folder / "predict.bin", "rb") as file:
        compiled = torch.compiler.load_compiled_function(file)
    torch.testing.assert_close(compiled(model, x), expected)
    print(f"loaded, and gave eager's results, in {time.perf_counter() - start:.2f} s")
    print(f"Numba was {'imported' if sys.modules.get('numba') else 'not imported'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "run"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    with torch.no_grad():
        {"build": build, "run": run}[options.step](options.folder)
