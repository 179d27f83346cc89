"""Rank 1 is late for the first collective, in which NCCL connects the ranks. It "works", or it "sleeps"."""

import sys
import time

import torch
import torch.distributed as dist
from common import LONG_S, finish, setup

rank, device = setup(eager=True)
x = torch.ones(64, device=device)
ends = time.time() + LONG_S
while rank == 1 and "works" in sys.argv and time.time() < ends:
    tokens = sorted(str(number) for number in range(100_000))
if rank == 1 and "sleeps" in sys.argv:
    time.sleep(3600)  # here
dist.all_reduce(x)
print(x[0].item())
finish()
