"""Healthy: each rank queues many products and all-reduces, then waits while the GPUs work them off."""

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
x = torch.randn(64, 64, device=device)
for _ in range(24):
    x = x @ x
    dist.all_reduce(x)
torch.cuda.synchronize()
finish()
