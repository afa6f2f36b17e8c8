"""PyTorch's calls for the rows of bench/other.cpp, on each rank's plain tensors."""

from collections.abc import Callable

import torch
import torch.distributed as dist

Call = Callable[[], object]


def check_replicas(tensors: list[torch.Tensor]) -> bool:
    """PyTorch has no such call, so each rank compares its bits with rank 0's, and all learn the answer."""
    same = True
    for tensor in tensors:
        bits = tensor.view(torch.int64)
        first = torch.empty_like(bits) if dist.get_rank() else bits
        dist.broadcast(first, 0)
        same &= first is bits or torch.equal(first, bits)
    answer = torch.tensor(int(same))
    dist.all_reduce(answer, dist.ReduceOp.MIN)
    return bool(answer)


def other_calls(sizes: list[int]) -> dict[str, list[Call]]:
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    wholes = [torch.ones(size) for size in sizes]
    sources, targets = ([whole.chunk(ranks)[rank].clone() for whole in wholes] for _ in range(2))
    flat, shard = torch.cat(wholes), torch.cat(sources)

    def parts(whole: torch.Tensor) -> list[torch.Tensor] | None:
        return None if rank else list(whole.chunk(ranks))

    return {
        "load_state": [lambda: torch._foreach_copy_(targets, sources)],
        "check_replicas": [lambda: check_replicas(wholes), lambda: check_replicas([torch.cat(wholes)])],
        "flat scatter": [lambda: dist.scatter(shard, parts(flat), src=0)],
        "flat gather": [lambda: dist.gather(shard, parts(torch.empty_like(flat)), dst=0)],
    }
