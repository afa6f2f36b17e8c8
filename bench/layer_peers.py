"""PyTorch's calls for the rows of bench/layers.cpp: plain tensors on one rank, and DTensors on several."""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

Call = Callable[[], object]
EXPERTS = 8
CHOSEN = 2


class Routing:
    """Sorts the tokens' choices by expert, and moves rows in that order to and from the experts' ranks."""

    def __init__(self, choices: torch.Tensor) -> None:
        self.order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=EXPERTS)
        self.tokens = self.order // CHOSEN
        if dist.is_initialized():
            ranks = dist.get_world_size()
            arriving = torch.empty_like(counts)
            dist.all_to_all_single(arriving, counts)
            self.sent, self.received = (each.view(ranks, -1).sum(1).tolist() for each in (counts, arriving))
            local_experts = torch.arange(EXPERTS) % (EXPERTS // ranks)
            self.by_expert = local_experts.repeat_interleave(arriving).argsort(stable=True)

    def send(self, routed: torch.Tensor) -> torch.Tensor:
        """Returns this rank's experts' rows, grouped by expert."""
        if not dist.is_initialized():
            return routed
        self.inbox = routed.new_empty(sum(self.received), routed.shape[1])
        dist.all_to_all_single(self.inbox, routed, self.received, self.sent)
        return self.inbox.index_select(0, self.by_expert)

    def send_back(self, grouped: torch.Tensor, routed: torch.Tensor) -> torch.Tensor:
        """Undoes `send`, through the same buffers."""
        if not dist.is_initialized():
            return grouped
        dist.all_to_all_single(routed, self.inbox.index_copy_(0, self.by_expert, grouped), self.sent, self.received)
        return routed


def through_experts(rows: torch.Tensor, choices: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Sends each row to its experts' ranks, groups the rows by expert, and sums them back."""
    routing = Routing(choices)
    routed = rows.index_select(0, routing.tokens)
    routed = routing.send_back(routing.send(routed), routed)
    return torch.zeros_like(rows).index_add_(0, routing.tokens, routed.mul_(gates.flatten()[routing.order, None]))


def gradient_calls(n: int, width: int, ranks: int) -> dict[str, list[Call]]:
    """These work on each rank's plain tensors, without autograd, which is the fastest way."""
    y, d_y = torch.randn(n, width // ranks).softmax(1), torch.randn(n, width // ranks)
    d_out, gates = torch.randn(n // ranks, width), torch.randn(n // ranks, CHOSEN)
    indices = torch.randint(n, (n,))
    routing = Routing(torch.randint(EXPERTS, gates.shape))
    places = routing.order.argsort().view(-1, CHOSEN)
    routed = d_out.index_select(0, routing.tokens)
    grouped = routing.send(routed)

    def sharded_softmax() -> torch.Tensor:
        product = y * d_y
        total = product.sum(1, keepdim=True)
        dist.all_reduce(total)
        return product.addcmul_(y, total, value=-1)

    def combine() -> tuple[torch.Tensor, torch.Tensor]:
        """The forward call has left the experts' rows on their tokens' ranks."""
        d_rows = d_out.index_select(0, routing.tokens)
        d_gates = torch.bmm(d_rows[:, None], routed[:, :, None]).flatten()[places]
        return routing.send(d_rows.mul_(gates.flatten()[routing.order, None])), d_gates

    return {
        "softmax_backward": [
            sharded_softmax if ranks > 1 else lambda: torch._softmax_backward_data(d_y, y, 1, y.dtype)
        ],
        "embedding_backward": [
            lambda: torch.ops.aten.embedding_dense_backward(d_out, indices, n, -1, False),
            lambda: torch.zeros(n, width).index_add_(0, indices, d_out),
        ],
        "dispatch_rows_backward": [
            lambda: functional.embedding_bag(places, routing.send_back(grouped, routed), mode="sum"),
            lambda: torch.zeros_like(d_out).index_add_(0, routing.tokens, routing.send_back(grouped, routed)),
        ],
        "combine_rows_backward": [combine],
    }


def calls_along_rows(n: int, width: int, mesh: DeviceMesh | None) -> dict[str, Call]:
    ranks = mesh.size() if mesh else 1

    def placed(local: torch.Tensor, placement: Shard | Replicate) -> torch.Tensor:
        return DTensor.from_local(local, mesh, [placement]) if mesh else local

    def whole(result: torch.Tensor) -> torch.Tensor:
        return result.full_tensor() if isinstance(result, DTensor) else result

    def rms_norm(rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if not mesh:
            return functional.rms_norm(rows, [width], scale, 1e-5)
        # PyTorch's own call fails on sharded columns.
        return rows * (rows.square().mean(1, keepdim=True) + 1e-5).rsqrt() * scale

    x, d_out = (placed(torch.randn(n, width // ranks), Shard(1)) for _ in range(2))
    gain, bias = (placed(torch.randn(width), Replicate()) for _ in range(2))
    leaves = [each.detach().requires_grad_() for each in (x, gain, bias)]
    rms = rms_norm(leaves[0], leaves[1])
    layer = functional.layer_norm(leaves[0], [width], leaves[1], leaves[2])
    targets = placed(torch.ones(n, dtype=torch.int64), Replicate())
    rows, gates = torch.randn(n // ranks, width), torch.randn(n // ranks, CHOSEN)
    choices = torch.randint(EXPERTS, gates.shape)
    return {
        "argmax": lambda: whole(x.argmax(1)),
        "top_k": lambda: x.topk(8),
        "logsumexp": lambda: whole(x.logsumexp(1)),
        "rms_norm": lambda: rms_norm(x, gain),
        "rms_norm_backward": lambda: torch.autograd.grad(rms, leaves[:2], d_out, retain_graph=True),
        "layer_norm": lambda: functional.layer_norm(x, [width], gain, bias),
        "layer_norm_backward": lambda: torch.autograd.grad(layer, leaves, d_out, retain_graph=True),
        "smoothed loss and gradient": lambda: torch.autograd.grad(
            functional.cross_entropy(leaves[0], targets, label_smoothing=0.1), leaves[0]
        ),
        "route, dispatch and combine": lambda: through_experts(rows, choices, gates),
    }


def local_calls(n: int, width: int) -> dict[str, Call]:
    a, out = torch.randn(n, width), torch.zeros(n, width)
    b, mask, indices = a.abs() + 1, a > 0, torch.randint(n, (n,))
    narrow, narrow_weight = a.bfloat16(), torch.randn(width, width).bfloat16()
    targets = torch.ones(n, dtype=torch.int64)

    @cache
    def groups() -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(rows, torch.randn(width, width)) for rows in torch.randn(n * CHOSEN, width).chunk(EXPERTS)]

    def grouped_product() -> torch.Tensor:
        result = torch.empty(n * CHOSEN, width)
        for (rows, weight), part in zip(groups(), result.chunk(EXPERTS), strict=True):
            torch.mm(rows, weight, out=part)
        return result

    @cache
    def d_groups() -> list[torch.Tensor]:
        return [torch.randn_like(rows) for rows, _ in groups()]

    def grouped_weight_gradient() -> None:
        for (rows, d_weight), d_out in zip(groups(), d_groups(), strict=True):
            torch.mm(rows.T, d_out, out=d_weight)

    @cache
    def output_layer() -> tuple[torch.Tensor, torch.Tensor]:
        weight = torch.randn(24000 if n >= 1000 else 1000, width) * 0.02
        return a.clone().requires_grad_(), weight.requires_grad_()

    def loss() -> None:
        x, weight = output_layer()
        x.grad = None
        functional.cross_entropy(functional.linear(x, weight), targets).backward()

    return {
        "compare": lambda: a < b,
        "where": lambda: torch.where(mask, a, b),
        "causal mask": lambda: torch.where(torch.arange(n)[:, None] >= torch.arange(width), a, -math.inf),
        "sin": a.sin,
        "cos": a.cos,
        "rsqrt": b.rsqrt,
        "pow": lambda: b.pow(a),
        "erf": a.erf,
        "cat": lambda: torch.cat([a, b], 1),
        "index_select": lambda: a.index_select(0, indices),
        "index_add": lambda: out.index_add_(0, indices, a),
        "grouped product": grouped_product,
        "grouped product's weight gradient": grouped_weight_gradient,
        # PyTorch's CPU has no product of bf16 into f32, so it converts first.
        "bf16 product onto f32": lambda: out.addmm_(narrow.float(), narrow_weight.float()),
        "fused loss": loss,
    }


def layer_calls(n: int, width: int, mesh: DeviceMesh | None) -> dict[str, list[Call]]:
    calls = calls_along_rows(n, width, mesh) | ({} if mesh else local_calls(n, width))
    return {name: [call] for name, call in calls.items()} | gradient_calls(n, width, mesh.size() if mesh else 1)
