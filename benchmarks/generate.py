"""Checks Hugging Face's `generate()` with a static cache against float32, then gives its tokens a second.

    python -m benchmarks.generate [--tokens 256] [--rounds 5] [--without inductor]

The model has the sizes of Llama-3.2-1B, and random weights in bfloat16. `generate` compiles its decoding step itself,
with `reduce-overhead`. A time is that of one whole call by the wall clock, the median of rounds in which the columns
take turns.
"""

import argparse
import copy
import functools
import statistics
import warnings

import torch
import transformers

from benchmarks.measuring import fxfuser_backend, machine, refuse_debugging_options, wall_seconds
from benchmarks.networks.standard import llama_1b
from benchmarks.tables import LABELS, table
from fxfuser import FallbackWarning, ModeWarning
from fxfuser.inspection.report import Report


class Generator:
    """A copy of the model, which decodes under one compiler, or with none in eager."""

    def __init__(self, model, prompt, tokens, backend=None):
        self.model, self.prompt = copy.deepcopy(model), prompt
        self.settings = {"cache_implementation": "static", "min_new_tokens": tokens, "max_new_tokens": tokens}
        self.settings |= {"do_sample": False, "use_cache": True, "pad_token_id": 0, "disable_compile": not backend}
        if backend:
            config = transformers.CompileConfig(backend=backend, mode=None if callable(backend) else "reduce-overhead")
            config._compile_all_devices = True
            self.settings["compile_config"] = config

    def __call__(self, **settings):
        return self.model.generate(
            self.prompt, attention_mask=torch.ones_like(self.prompt), **self.settings, **settings
        )

    def errors(self, wide):
        """How far its logits, and eager's for the same tokens, are from those of the model in float32."""
        made = self(return_dict_in_generate=True, output_logits=True)
        tokens, first = made.sequences[:, :-1], self.prompt.shape[1] - 1
        exact, eagers = (model(tokens).logits[:, first:] for model in (wide, self.model))
        return [float((logits - exact).norm() / exact.norm()) for logits in (torch.stack(made.logits, 1), eagers)]


@torch.no_grad()
def prepare(options):
    """A generator for each column, compiled and checked."""
    torch.manual_seed(0)
    with torch.device(options.device):
        model = llama_1b(*((1, 512) if options.tiny else (16, 128256))).bfloat16().eval()
        prompt = torch.randint(5, model.config.vocab_size, (1, options.prompt))
    graphs, wide = [], copy.deepcopy(model).float()
    mode = "reduce-overhead" if options.device == "cuda" else None
    backends = {"eager": None, "inductor": "inductor", "fxfuser": fxfuser_backend(graphs, mode)}
    columns = {k: Generator(model, prompt, options.tokens, backends[k]) for k in backends if k not in options.without}
    for label, generator in columns.items():
        error, eagers_error = generator.errors(wide)
        print(
            f"{LABELS[label]}: the logits are {error:.2%} from float32's, and eager's {eagers_error:.2%}.", flush=True
        )
        if label == "fxfuser" and not error <= 2 * eagers_error:
            raise SystemExit("That is more than rounding explains.")
    report = Report(graphs)
    print(f"fxfuser's step: {len(report.kernels)} kernels, and left to PyTorch {sorted(set(report.fallbacks))}.")
    if not report.kernels:
        raise SystemExit("fxfuser made no kernel")
    return columns


@torch.no_grad()
def measure(columns, options):
    timed = functools.partial(wall_seconds, device=options.device, repeats=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        samples = [{label: timed(column) for label, column in columns.items()} for _ in range(options.rounds)]
    speeds = {label: sorted(options.tokens / sample[label] for sample in samples) for label in columns}
    rows = [
        [LABELS[k], f"{statistics.median(each):.0f}", f"{each[0]:.0f} to {each[-1]:.0f}"] for k, each in speeds.items()
    ]
    print(machine(options.device), table(["generate()", "tokens a second", "rounds"], rows), sep="\n\n", flush=True)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--tokens", type=int, default=256, help="new ones")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", choices=["eager", "inductor"], default=[], help="columns to leave out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests the benchmark")
    parser.add_argument("--tiny", action="store_true", help="a model that the emulator can run")
    options = parser.parse_args(arguments)
    if min(options.prompt, options.tokens - 1, options.rounds) < 1:
        parser.error("it takes a prompt, two new tokens and one round at least")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    return options


def main():
    options = parse()
    refuse_debugging_options()
    for category in (FallbackWarning, ModeWarning):
        warnings.simplefilter("error", category)
    measure(prepare(options), options)


if __name__ == "__main__":
    main()
