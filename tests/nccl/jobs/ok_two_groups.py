"""Healthy: each step reduces within a pair of ranks, then among all, as tensor and data parallelism do."""

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup(eager=True)
pair = dist.new_group([0, 1])
x = torch.randn(64, 64, device=device)
for step in range(10):
    x = x @ x
    if rank < 2:
        dist.all_reduce(x, group=pair)
    dist.all_reduce(x)
    print(step, x.sum().item())
finish()
