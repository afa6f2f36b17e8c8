"""Compares the results that layers.cpp prints with PyTorch's in f64, gradients by autograd: layers | layers.py"""

import sys

import torch
from torch.nn import functional

ours = {}
for line in sys.stdin:
    head, _, values = line.partition(":")
    name, *shape = head.split()
    ours[name] = torch.tensor([float(value) for value in values.split()], dtype=torch.float64).view(*map(int, shape))

x, up, gain, bias, table, weights, matrices = (
    ours.pop(name).requires_grad_() for name in ("x", "up", "gain", "bias", "table", "weights", "matrices")
)
targets, top = up.argmax(1), x.topk(2)
gates = top.values.detach().requires_grad_()
expected = {
    "functions": torch.where(x > up, x.sin() * up.cos(), x.erf() + x.abs().rsqrt().pow(up)),
    "logsumexp": x.logsumexp(1),
    "argmax": targets.double(),
    "top_values": top.values,
    "top_indices": top.indices.double(),
    "cat": torch.cat([top.values, targets[:, None]], 1),
    "index_select": table.index_select(0, targets),
    "d_embedding": torch.autograd.grad(functional.embedding(targets, table, padding_idx=1), table, x)[0],
}


def add(name, result, upstream, **inputs):
    expected[name] = result
    gradients = torch.autograd.grad(result, list(inputs.values()), upstream)
    expected.update({f"{name}_d_{key}": gradient for key, gradient in zip(inputs, gradients, strict=True)})


add("rms", functional.rms_norm(x, [5], gain, 1e-5), up, x=x, gain=gain)
add("layer", functional.layer_norm(x, [5], gain, bias), up, x=x, gain=gain, bias=bias)
losses = functional.cross_entropy(x @ table.T, targets, ignore_index=1, label_smoothing=0.1, reduction="none")
add("loss", losses * weights, torch.ones_like(losses), x=x, table=table)
mixed = torch.einsum("ti,tkio,tk->to", x, matrices[top.indices], gates)
add("experts", mixed, up, x=x, gates=gates, matrices=matrices)

torch.testing.assert_close(ours, expected, rtol=1e-12, atol=1e-12)
print(f"{len(expected)} results of the layers match PyTorch")
