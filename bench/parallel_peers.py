"""The peers of the data-parallel step. Each goes from full gradients to fresh weights and cleared gradients."""

import importlib.util
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

Step = Callable[[], float]


def seconds_of(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def flat_all_reduce(fresh: torch.Tensor, sizes: list[int]) -> Step:
    """One all-reduce of a flat buffer, a clip and fused AdamW. 16-bit weights have f32 masters, as ours do."""
    has_masters = fresh.dtype != torch.float32
    weights, grads = fresh.clone(), fresh.clone()
    masters, wide_grads = (weights.float(), grads.float()) if has_masters else (weights, grads)
    params = list(masters.split(sizes))
    for param, grad in zip(params, wide_grads.split(sizes), strict=True):
        param.grad = grad
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        dist.all_reduce(grads)
        if has_masters:
            wide_grads.copy_(grads)
        clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        if has_masters:
            weights.copy_(masters)
        grads.zero_()

    def refilled_step() -> float:
        grads.copy_(fresh)
        return seconds_of(step)

    return refilled_step


class GivenGradients(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: FunctionCtx, grads: list[torch.Tensor], *_params: torch.Tensor) -> torch.Tensor:
        context.grads = grads
        return torch.zeros(())

    @staticmethod
    def backward(context: FunctionCtx, *_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *context.grads


class Model(nn.Module):  # type: ignore[misc]
    """It computes nothing, and its backward pass only hands over the gradients."""

    def __init__(self, grads: list[torch.Tensor]) -> None:
        super().__init__()
        self.grads = grads
        self.weights = nn.ParameterList(grad.clone() for grad in grads)

    def forward(self, _batch: torch.Tensor) -> torch.Tensor:
        return GivenGradients.apply(self.grads, *self.weights)


def wrapped(fresh: torch.Tensor, sizes: list[int], wrapper: str) -> Step:
    """PyTorch's own wrappers work inside the backward pass, so the time of that pass without them is taken off."""
    grads = list(fresh.split(sizes))
    plain, batch = Model(grads), torch.zeros(1)
    model: nn.Module = Model(grads)
    if wrapper == "DDP":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(batch).backward()
        clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=wrapper != "DDP")

    def step_less_backward() -> float:
        if wrapper != "DDP":
            plain.zero_grad()
        return seconds_of(step) - seconds_of(lambda: plain(batch).backward())

    return step_less_backward


def cpu_adam(fresh: torch.Tensor) -> Step | None:
    """DeepSpeed's update alone, of this rank's shard. It is left out where DeepSpeed is not installed."""
    if importlib.util.find_spec("deepspeed") is None:
        return None
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    shard = fresh.chunk(dist.get_world_size())[0].clone()
    shard.grad = shard.clone()
    optimizer = DeepSpeedCPUAdam([shard], weight_decay=0.01)
    return lambda: seconds_of(optimizer.step)


def step_of(fresh: torch.Tensor, sizes: list[int], peer: str) -> Step | None:
    """Returns a call that takes one step and returns its seconds."""
    if peer == "CPUAdam":
        return cpu_adam(fresh)
    return wrapped(fresh, sizes, peer) if peer else flat_all_reduce(fresh, sizes)
