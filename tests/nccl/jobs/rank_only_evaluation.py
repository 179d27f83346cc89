"""Rank 0 alone evaluates through DDP, whose forward pass broadcasts the buffers. Rank 1 is in a barrier."""

import torch
import torch.distributed as dist
from common import batches, network, setup
from torch.nn.parallel import DistributedDataParallel

rank, device = setup()
module = network()
module.register_buffer("mean", torch.zeros(4))
model = DistributedDataParallel(module.to(device))
for inputs, _ in batches(4):
    model(inputs.to(device)).sum().backward()
if rank == 0:
    with torch.no_grad():
        outputs = [model(inputs.to(device)) for inputs, _ in batches(2)]  # here
dist.barrier()
