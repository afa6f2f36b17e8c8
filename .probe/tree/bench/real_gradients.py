"""Writes distilgpt2's gradients on the README, their exact norm and PyTorch's: real_gradients.py DIRECTORY"""

import json
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main() -> None:
    directory = Path(sys.argv[1])
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        Path("README.md").read_text(), truncation=True, max_length=512, return_tensors="pt"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model(tokens, labels=tokens).loss.backward()
    grads = [parameter.grad.flatten() for parameter in model.parameters()]
    torch.cat(grads).numpy().tofile(directory / "distilgpt2.f32")
    (directory / "distilgpt2.txt").write_text("distilgpt2 1 " + " ".join(str(len(grad)) for grad in grads) + "\n")
    # Squares of floats are exact in double, and fsum rounds their sum once.
    exact = math.sqrt(
        math.fsum(
            square for grad in grads for part in grad.split(1 << 20) for square in part.double().square().tolist()
        )
    )
    values = {"value/distilgpt2/exact": exact, "value/distilgpt2/PyTorch": float(torch.nn.utils.get_total_norm(grads))}
    (directory / "distilgpt2.json").write_text(json.dumps({"benchmarks": [values]}))


if __name__ == "__main__":
    main()
