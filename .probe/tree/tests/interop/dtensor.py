"""Compares local shards with DTensor's, on 4 ranks of torchrun: dtensor.py FILE, where FILE is what shards printed."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

mesh = init_device_mesh("cpu", (2, 2))
lines = [line.split() for line in Path(sys.argv[1]).read_text().splitlines()]
mine = [line[1:] for line in lines if int(line[0]) == dist.get_rank()]
assert len(mine) == 16
for rows, columns, layout, *values in mine:
    whole = torch.arange(int(rows) * int(columns)).reshape(int(rows), int(columns))
    placements = [Replicate() if letter == "R" else Shard(int(letter)) for letter in layout]
    # Each rank slices its own copy: a scatter's worker thread can outlive Python, which aborts the process.
    theirs = distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local().flatten().tolist()
    assert theirs == [int(value) for value in values], (rows, columns, layout, theirs, values)
dist.destroy_process_group()
