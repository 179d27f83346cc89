"""Rank 2 reduces a flat tensor of the length given, and the others one of 4 by 8, behind a product."""

import sys

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
dist.barrier()
features = torch.randn(64, 64, device=device)
covariance = features.T @ features
x = torch.ones(int(sys.argv[1]) if rank == 2 else (4, 8), device=device)
dist.all_reduce(x)  # here
print(x.sum().item())
finish()
