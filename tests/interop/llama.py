"""Compares the Llama example with transformers: llama.py PROGRAM"""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy
import tiny_llama
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

PROGRAM = sys.argv.pop(1)
MAKE_TOKENS = Path(__file__).resolve().parents[2] / "examples/transformer/make_tokens.py"


def output(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ours(*flags):
    """The loss and the gradient's norm of each step, and then the first batch's loss."""
    return [float(x) for x in re.findall(r"(?:^step \d+ loss|grad_norm|is now) (\S+)", output(PROGRAM, *flags), re.M)]


def loss_at(model, token_file, step, batch, context):
    tokens = torch.from_numpy(numpy.fromfile(token_file, "<i4")).long()
    starts = len(tokens) - context
    firsts = [(i * starts // batch + (step - 1) * context) % starts for i in range(batch)]
    rows = torch.stack([tokens[first : first + context + 1] for first in firsts])
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def theirs(folder, token_file, steps, batch, context, lr):
    """The same figures as `ours`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    figures = []
    for step in range(1, steps + 1):
        loss = loss_at(model, token_file, step, batch, context)
        loss.backward()
        # PyTorch's own f32 sum over 28 million squares is off by more than the tolerance.
        norm = torch.stack([p.grad.double().norm() for p in model.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1, norm.float())
        optimizer.step()
        optimizer.zero_grad()
        figures += [loss.item(), norm.item()]
    return [*figures, loss_at(model, token_file, 1, batch, context).item()]


class Llama(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_close(self, actual, expected, tolerance=1e-4):
        numpy.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

    def assert_opens_with_loss(self, folder, loss, token_file, batch, context):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        self.assertEqual(model.dtype, torch.float32)
        self.assert_close(loss_at(model, token_file, 1, batch, context).item(), loss)

    def test_the_tiny_models_have_the_figures_that_ci_expects(self):
        for name, tiny in {"tied": tiny_llama.TIED, "untied": tiny_llama.UNTIED}.items():
            folder, exported = self.folder / name, self.folder / f"{name}.exported"
            flags = tiny.write(folder)
            batch = folder / "tokens", tiny_llama.BATCH, tiny_llama.CONTEXT
            figures = theirs(folder, batch[0], tiny_llama.STEPS, *batch[1:], tiny_llama.LR)
            self.assert_close(tiny.expected, figures, 1e-5)
            self.assert_opens_with_loss(exported, ours(*flags, "--export", exported)[-1], *batch)

    def test_transformers_opens_the_random_model(self):
        tokens, exported = self.folder / "tokens", self.folder / "exported"
        tiny_llama.write_tokens(tokens, list(b"to be or not to be, that is the question. " * 20))
        loss = ours("--tokens", tokens, "--dp", 2, "--tp", 2, "--export", exported)[-1]
        self.assert_opens_with_loss(exported, loss, tokens, 16, 32)

    def test_smollm2_is_fine_tuned_as_transformers_would(self):
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
        )
        text, tokens, exported = self.folder / "text", self.folder / "tokens", self.folder / "exported"
        # <|im_end|> is this model's padding token.
        turn = "<|im_start|>user\nWhat is {} squared?<|im_end|>\n<|im_start|>assistant\nI make it {}.<|im_end|>\n"
        text.write_text("".join(turn.format(n, n * n) for n in range(50)))
        output(sys.executable, MAKE_TOKENS, source, text, tokens)
        self.assertGreater(tokens.stat().st_size, 4000)
        tokens.write_bytes(tokens.read_bytes()[:4000])

        expected = theirs(source, tokens, steps=1, batch=4, context=128, lr=2e-5)
        print(f"\ntransformers: {expected}", file=sys.stderr)
        flags = ["--model", source, "--tokens", tokens]
        for dp, tp in [(1, 1), (2, 1), (1, 3)]:
            figures = ours(*flags, "--steps", 1, "--dp", dp, "--tp", tp)
            print(f"{dp} x {tp}: {figures}", file=sys.stderr)
            self.assert_close(figures, expected)

        figures = ours(*flags, "--steps", 5, "--export", exported)
        self.assertLess(max(figures[-3], figures[-1]), figures[0])
        self.assert_opens_with_loss(exported, figures[-1], tokens, 4, 128)
        ids = AutoTokenizer.from_pretrained(exported).encode(text.read_text())
        self.assertEqual(ids[:1000], numpy.fromfile(tokens, "<i4").tolist())


if __name__ == "__main__":
    unittest.main()
