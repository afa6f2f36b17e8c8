"""Times PyTorch for the benchmark program, which starts one of these beside each rank.

Standard input is a socket. Each line from it names a row, and is answered with one round's seconds as a double.
"""

import argparse
import gc
import math
import re
import socket
import struct
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import cast
from unittest import mock

import torch
import torch.distributed as dist
from checkpoint_peers import timed_call
from layer_peers import layer_calls
from other_peers import other_calls
from parallel_peers import step_of
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

Call = Callable[[], object]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}
SELF_TIMED = "a call that returns its own seconds"
SPIN_SECONDS = 0.01  # how long either side's idle threads may hold the cores


@cache
def mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (dist.get_world_size(),))


def seconds(call: Call, calls: int) -> float:
    """Ranks must make the same number of calls, so they go by rank 0's clock."""
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    elapsed = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    if dist.is_initialized():
        dist.broadcast(elapsed, 0)
    return float(elapsed)


def calls_in_a_round(seconds_each: float) -> int:
    return min(2000, math.ceil(4e-3 / seconds_each))


def warm_up(call: Call) -> float:
    """Returns a call's time after the same warm-up as bench/harness.cpp gives ours."""
    spent = each = seconds(call, 1)
    while spent < 40e-3 and each > 2e-6:
        calls = calls_in_a_round(each)
        each = seconds(call, calls)
        spent += calls * each
    return each


def host_seconds(call: Call, calls: int = 8) -> float:
    """Each call starts on an idle GPU, and the clock stops when it returns."""
    total = 0.0
    for _ in range(calls):
        total += seconds(call, 1)
        torch.cuda.synchronize()
    return total / calls


def until_gpu_ends(call: Call) -> Call:
    def finished() -> None:
        call()
        torch.cuda.synchronize()

    return finished


def sizes_of(model: str) -> list[int]:
    path = Path("build/bench/distilgpt2.txt" if model == "distilgpt2" else "bench/models.txt")
    rows = [line.split() for line in path.read_text().splitlines()]
    return [int(size) for name, repeats, *layer in rows if name == model for size in layer * int(repeats)]


def noise(count: int, dtype: torch.dtype, size: float = 0.01) -> torch.Tensor:
    period = (torch.randn(min(count, 65521)) * size).to(dtype)
    return period.repeat(-(-count // len(period)))[:count]


def gradients_of(model: str, dtype: torch.dtype, variant: str, way: str) -> Iterator[torch.Tensor]:
    if model == "distilgpt2":
        data = bytearray(Path("build/bench/distilgpt2.f32").read_bytes())
        yield from torch.frombuffer(data, dtype=dtype).split(sizes_of(model))
        return
    for size in sizes_of(model):
        if way.startswith("shards"):
            yield DTensor.from_local(noise(size // mesh().size(), dtype), mesh(), [Shard(0)])
        elif way.startswith("replicas"):
            yield DTensor.from_local(noise(size, dtype), mesh(), [Replicate()])
        elif variant == "strided":
            yield noise(2 * size, dtype).view(-1, 1024)[:, :512]
        elif variant == "unaligned":
            yield noise(size + 1, dtype)[1:]
        elif variant == "sparse":
            yield noise(size, dtype) * (torch.arange(size) % 97 == 0)
        else:
            yield (
                torch.ones(size, dtype=dtype)
                if variant == "constant"
                else noise(size, dtype, 1e-39 if variant == "subnormal" else 0.01)
            )


def list_calls(table: str, model: str, dtypes: str, variant: str, way: str) -> dict[str, list[Call]]:
    """Where PyTorch has two ways, both are timed, and the faster counts."""
    on_gpu = table == "gpu"
    grads = [
        grad.cuda() if on_gpu else grad
        for name in dtypes.split("+")
        for grad in gradients_of(model, DTYPES[name], variant, way)
    ]
    params = [torch.empty_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    p = float(variant[2:]) if variant.startswith("p=") else 2.0
    ways = [True] if on_gpu else [True, False]

    def finished(result: torch.Tensor) -> float:
        value = result.full_tensor() if isinstance(result, DTensor) else result
        if on_gpu:
            torch.cuda.synchronize()
        return float(value)

    @cache
    def adamw() -> torch.optim.Optimizer:
        return torch.optim.AdamW([param.zero_() for param in params], fused=True)

    @cache
    def sgd() -> torch.optim.Optimizer:
        return torch.optim.SGD([param.zero_() for param in params], momentum=0.9, fused=True)

    def step(foreach: bool, optimizer: Callable[[], torch.optim.Optimizer] = adamw) -> float:
        norm = clip_grad_norm_(params, 1e30, foreach=foreach)
        optimizer().step()
        return finished(norm)

    def both(call: Callable[[bool], object]) -> list[Call]:
        return [lambda foreach=foreach: call(foreach) for foreach in ways]  # type: ignore[misc]

    # PyTorch multiplies by the scale even when it is 1, so its two clips are one.
    clip = both(lambda foreach: finished(clip_grad_norm_(params, 1e30, p, foreach=foreach)))
    norm = both(lambda foreach: finished(get_total_norm(grads, p, foreach=foreach)))
    steps = both(step)
    one = torch.tensor(1.0).cuda() if on_gpu else torch.tensor(1.0)
    scale = both(lambda foreach: clip_grads_with_norm_(params, 0.9999, one, foreach=foreach))
    return {
        "norm": norm,
        "idle clip": clip,
        "scaling clip": clip,
        "scale": [until_gpu_ends(call) for call in scale] if on_gpu else scale,
        "host time of an asynchronous clip": both(lambda foreach: clip_grad_norm_(params, 1e30, foreach=foreach)),
        "clip by value": both(lambda foreach: clip_grad_value_(params, 0.01, foreach=foreach)),
        "step": steps,
        "": steps,
        "streamed": steps,
        "SGD with momentum": both(lambda foreach: step(foreach, sgd)),
    }


def matrix_calls(n: int) -> dict[str, list[Call]]:
    def filled(placement: Shard | Partial | Replicate, dtype: torch.dtype = torch.float32) -> DTensor:
        shape = [n, n]
        if isinstance(placement, Shard):
            shape[placement.dim] //= mesh().size()
        return DTensor.from_local(noise(shape[0] * shape[1], dtype, 1).view(shape), mesh(), [placement])

    a, b, c, columns = filled(Shard(0)), filled(Shard(0)), filled(Shard(0)), filled(Shard(1))
    narrow, narrow_too = filled(Shard(0), torch.bfloat16), filled(Shard(0), torch.bfloat16)
    pending, whole = filled(Partial()), filled(Replicate())
    tokens = DTensor.from_local(torch.arange(n) * 7919 % n, mesh(), [Replicate()])

    def cross_entropy() -> torch.Tensor:
        with loss_parallel():
            return functional.cross_entropy(columns, tokens, reduction="none")

    calls: dict[str, Call] = {
        "all-gather": lambda: a.redistribute(placements=[Replicate()]),
        "all-to-all": lambda: a.redistribute(placements=[Shard(1)]),
        "all-reduce": lambda: pending.redistribute(placements=[Replicate()]),
        "reduce-scatter": lambda: pending.redistribute(placements=[Shard(0)]),
        "add": lambda: a + b,
        "bf16 add in place": lambda: narrow.add_(narrow_too),
        "a * b + 2 * a": lambda: a * b + 2 * a,
        "gelu": lambda: functional.gelu(a, approximate="tanh"),
        "own function": lambda: a * b + 1,
        "to bf16": lambda: a.bfloat16(),
        "normal fill": lambda: c.to_local().normal_(),
        "sum": lambda: float(a.sum().full_tensor()),
        "max": lambda: float(a.max().full_tensor()),
        "dot": lambda: float(torch.dot(a.flatten(), b.flatten()).full_tensor()),
        "sum along rows": lambda: a.sum(1),
        "sum along columns": lambda: a.sum(0),
        "variance": lambda: float(a.var().full_tensor()),
        "norm of a Partial": lambda: float(torch.linalg.vector_norm(pending).full_tensor()),
        "softmax": lambda: columns.softmax(1),
        "cross-entropy": cross_entropy,
        "embedding": lambda: functional.embedding(tokens, a),
        "matmul": lambda: a @ whole,
    }
    return {name: [call] for name, call in calls.items()}


def gpu_step_calls(model: str, dtype: str, master: str) -> dict[str, list[Call]]:
    """With a master, the gradients are widened before the step, and the weights are narrowed after it."""
    grads = [noise(size, DTYPES[dtype]).cuda() for size in sizes_of(model)]
    copies = [torch.zeros_like(grad) for grad in grads]
    params = [copy.float() for copy in copies] if master else copies
    param_grads = [grad.float() for grad in grads] if master else grads
    for param, grad in zip(params, param_grads, strict=True):
        param.grad = grad

    def step_of(optimizer: torch.optim.Optimizer) -> Callable[[], torch.Tensor]:
        def step() -> torch.Tensor:
            if master:
                torch._foreach_copy_(param_grads, grads)
            norm = clip_grad_norm_(params, 1e30, foreach=True)
            optimizer.step()
            if master:
                torch._foreach_copy_(copies, params)
            return norm

        return step

    @cache
    def graph() -> torch.cuda.CUDAGraph:
        capturable_step()  # the first step makes the state, which a replay must not do again
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            capturable_step()
        return captured

    capturable_step = step_of(torch.optim.AdamW(params, fused=True, capturable=True))
    step = step_of(torch.optim.AdamW(params, fused=True))
    zeroed = [grad.clone() for grad in grads]  # the next step needs its own gradients as they are
    step_and_zero = until_gpu_ends(lambda: (step(), torch._foreach_zero_(zeroed)))
    step_and_norm = until_gpu_ends(lambda: float(step()))
    return {
        "step": [step_and_norm],
        "step_async and get": [step_and_norm],
        "data-parallel step": [step_and_zero],
        "data-parallel step_async": [step_and_zero],
        "replayed graph": [until_gpu_ends(lambda: graph().replay())],
        "host time of an asynchronous step": [step],
    }


def gpu_math_calls(rows: str, columns: str, dtype: str) -> dict[str, list[Call]]:
    b = noise(int(rows) * int(columns), DTYPES[dtype]).cuda().view(int(rows), int(columns))
    a = b.clone()
    calls: dict[str, Call] = {
        "a += b": lambda: a.add_(b),
        "gelu": lambda: functional.gelu(b, approximate="tanh"),
        "to bf16": b.bfloat16,
        "to f32": b.float,
        "sum": lambda: float(b.sum()),
        "max": lambda: float(b.max()),
        "sum along columns": lambda: b.sum(0),
        "sum along rows": lambda: b.sum(1),
    }
    return {name: [until_gpu_ends(call)] for name, call in calls.items()}


def parallel_calls(model: str, dtype: str, peer: str) -> dict[str, list[Call]]:
    sizes = sizes_of(model)
    step = step_of(noise(sum(sizes), DTYPES[dtype]), sizes, peer)
    return {SELF_TIMED: [step]} if step else {}


def muon_calls(model: str) -> dict[str, list[Call]]:
    """Each rank does all the work, as it does under DDP."""
    layers, width = {"gpt2": (12, 768), "tiny": (24, 64)}[model]
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    params = [torch.randn(shape) * 0.01 for shape in layers * shapes]
    for param in params:
        param.grad = torch.randn_like(param) * 0.01
    optimizer = torch.optim.Muon(params)

    def step() -> float:
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return seconds(optimizer.step, 1)
        # Without the processor's help its bf16 products are a hundred times slower, which would flatter us.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            return seconds(optimizer.step, 1)

    return {SELF_TIMED: [step]}


def calls_for(inputs: tuple[str, ...]) -> dict[str, list[Call]]:
    if inputs[0] in ("parallel", "update"):
        return parallel_calls(*inputs[1:])
    if inputs[0] == "layers":
        return layer_calls(int(inputs[1]), int(inputs[2]), mesh() if dist.is_initialized() else None)
    if inputs[0] == "other":
        return other_calls(sizes_of(inputs[1]))
    if inputs[0] == "muon":
        return muon_calls(inputs[1])
    if inputs[0] in ("save", "load"):
        action, model, reshards, peer = inputs
        return {SELF_TIMED: [timed_call(action, sizes_of(model), bool(reshards), peer)]}
    if inputs[0] == "gpu step":
        return gpu_step_calls(*inputs[1:])
    if inputs[0] == "gpu math":
        return gpu_math_calls(*inputs[1:])
    return matrix_calls(int(inputs[0])) if len(inputs) == 1 else list_calls(*inputs)


def parse(row: str) -> tuple[tuple[str, ...], str] | None:
    """A row's inputs, and the name of its call."""
    if match := re.fullmatch(r"(norm|write|gpu|step)/(\S+) (\S+) ?(?!streamed|SGD)([^ (]*) ?(?:\((.*)\))? ?(.*)", row):
        table, model, dtypes, variant, way, call = match.groups(default="")
        return (table, model, dtypes, variant, way.split(" over ")[0] if " over " in way else ""), call
    if match := re.fullmatch(r"(?:math|redistribute)/(.*) (\d+) over \w+", row):
        return (match[2],), match[1]
    if match := re.fullmatch(r"layers/(.*) (\d+) x (\d+) over \w+", row):
        return ("layers", match[2], match[3]), match[1]
    if match := re.fullmatch(r"other/(.*) (\S+) over \w+", row):
        return ("other", match[2]), match[1]
    if match := re.fullmatch(r"(parallel|update)/(\S+) (\S+) over \w+(?: beside (\w+))?", row):
        return match.groups(default=""), SELF_TIMED
    if match := re.fullmatch(r"(save|load)/(\S+) on \d ranks?(, rows to columns)?(?: beside (\w+))?", row):
        return match.groups(default=""), SELF_TIMED
    if match := re.fullmatch(r"(muon)/(\S+) .*", row):
        return match.groups(), SELF_TIMED
    for pattern in r"(gpu step)/(\S+) (\S+)( with a master)?: (.*)", r"(gpu math)/(\d+) x (\d+) (\S+): (.*)":
        if match := re.fullmatch(pattern, row):
            return match.groups(default="")[:-1], match[5]
    return None


class Timer:
    """Holds one group's inputs at a time."""

    def __init__(self) -> None:
        self.inputs: tuple[str, ...] = ()
        self.calls: dict[str, list[Call]] = {}
        self.fastest: dict[str, Call] = {}

    def one_round(self, inputs: tuple[str, ...], name: str) -> float:
        if inputs != self.inputs:
            self.inputs, self.calls, self.fastest = inputs, {}, {}
            gc.collect()
            torch.cuda.empty_cache()  # our side needs that memory too
            self.calls = calls_for(inputs)
        if name not in self.calls:
            return 0
        time.sleep(SPIN_SECONDS)
        if name.startswith("host time"):
            return host_seconds(self.calls[name][0])
        if name == SELF_TIMED:
            return cast(float, self.calls[name][0]())
        if name not in self.fastest:
            forms = self.calls[name]
            self.fastest[name] = forms[0] if len(forms) == 1 else min(forms, key=lambda f: min(warm_up(f), warm_up(f)))
        call = self.fastest[name]
        result = seconds(call, calls_in_a_round(warm_up(call)))
        time.sleep(SPIN_SECONDS)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--store", type=Path, help="a new file for the ranks to meet in")
    arguments = parser.parse_args()
    if arguments.ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // arguments.ranks))
        store = arguments.store.resolve().as_uri()
        dist.init_process_group("gloo", store, rank=arguments.rank, world_size=arguments.ranks)
    timer = Timer()
    with socket.socket(fileno=0) as channel:
        for line in channel.makefile():
            found = parse(line.rstrip("\n"))
            channel.sendall(struct.pack("d", timer.one_round(*found) if found else 0))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
