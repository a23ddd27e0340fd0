"""Compiles DistilGPT2 with fxfuser, compares it with eager, and shows what was generated.

python examples/gpt2.py [--save plan.html]
"""

import argparse

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import fxfuser

MODEL = "distilbert/distilgpt2"
PROMPT = "The quickest way to move data is not to move it at"


def load():
    """The model and a prompt's tokens; offline, the same architecture with random weights."""
    try:
        model, tokenizer = GPT2LMHeadModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        print(f"Could not load {MODEL}, so this uses random weights. ({str(error).splitlines()[0]})")
        config = GPT2Config(n_layer=6)
        return GPT2LMHeadModel(config), torch.randint(config.vocab_size, (1, 12)), None
    print(f"Loaded {MODEL}.")
    return model, tokenizer(PROMPT, return_tensors="pt").input_ids, tokenizer


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", metavar="PATH", help="also write the plan as an HTML page")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids, tokenizer = load()
    model, ids = model.to(device).eval(), ids.to(device)
    print(f"Kernels run on {torch.cuda.get_device_name() if device == 'cuda' else 'the emulator: there is no GPU'}.")

    logits, expected = torch.compile(model, backend="fxfuser")(ids).logits, model(ids).logits
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    largest, error = expected.abs().max(), (logits - expected).abs().max()
    print(f"\nThe logits match eager's: they reach {largest:.3g}, and differ by at most {error:.1e}.")
    if tokenizer:
        print(f"{PROMPT}...{tokenizer.decode(logits[0, -1].argmax())}")

    report = fxfuser.explain(model, ids)
    kinds = [partition.kind for partition in report.partitions]
    print(f"\npartitions: {', '.join(f'{kinds.count(kind)} {kind}' for kind in ('kernel', 'meta', 'aten'))}")
    print(report.summary())
    print(f"\nThe first kernel:\n\n{report.kernels[0].source}")
    if args.save:
        report.save(args.save)


if __name__ == "__main__":
    main()
