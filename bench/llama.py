"""Times a whole fine-tuning step of the Llama example beside the same step in transformers."""

import argparse
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

# The first steps also allocate the optimizer's state and touch fresh memory.
WARM_UP = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("program", help="the path of train_transformer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the hub")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--context", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--threads", type=int, default=2, help="cores for each side")
    parser.add_argument("--dp", type=int, default=1, help="our data-parallel ranks, which share those cores")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a turn")
    return parser.parse_args()


def time_ours(arguments: argparse.Namespace, folder: str, token_file: Path) -> list[float]:
    flags = {"model": folder, "tokens": token_file, "steps": WARM_UP + arguments.steps}
    flags |= {"batch": arguments.batch, "context": arguments.context, "dp": arguments.dp}
    command = [arguments.program, *(f"--{name}={value}" for name, value in flags.items())]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(seconds) for seconds in re.findall(r"\((\S+) s,", printed)][WARM_UP:]


def time_theirs(arguments: argparse.Namespace, folder: str, tokens: list[int]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    times = []
    for batch in torch.tensor(tokens).view(-1, arguments.batch, arguments.context):
        start = time.perf_counter()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return times[WARM_UP:]


def main() -> None:
    arguments = parse_arguments()
    # Our program inherits these cores, and finds its threads from them.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    torch.set_num_threads(arguments.threads)
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["config.json", "model*.safetensors*"])
    count = (WARM_UP + arguments.steps) * arguments.batch * arguments.context
    tokens = random.Random(1).choices(range(AutoConfig.from_pretrained(folder).vocab_size), k=count)

    ours: list[float] = []
    theirs: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        token_file = Path(directory, "tokens")
        token_file.write_bytes(b"".join(token.to_bytes(4, "little") for token in tokens))
        for _ in range(arguments.rounds):
            ours += time_ours(arguments, folder, token_file)
            theirs += time_theirs(arguments, folder, tokens)
    for name, times in (("shardwise", ours), ("transformers", theirs)):
        print(f"{name:13} median {statistics.median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"{ratio:.2f}x transformers, at {arguments.batch} x {arguments.context} tokens on {arguments.threads} cores")


if __name__ == "__main__":
    main()
