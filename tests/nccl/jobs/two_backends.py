"""One group with Gloo and NCCL, which each number their own calls. On Gloo, rank 2 is "odd" or "late"."""

import sys
import time

import torch
import torch.distributed as dist
from common import LONG_S, finish, setup

rank, device = setup(backend="cpu:gloo,cuda:nccl")
on_gpu, on_cpu = torch.ones(64, device=device), torch.ones(4)
for _ in range(6):
    dist.all_reduce(on_gpu)
torch.cuda.synchronize()
for _ in range(2):
    dist.all_reduce(on_cpu)
ends = time.time() + LONG_S
while rank == 2 and "late" in sys.argv and time.time() < ends:
    tokens = sorted(str(number) for number in range(100_000))
if rank == 2 and "odd" in sys.argv:
    dist.broadcast(on_cpu, src=0)  # here
else:
    dist.all_reduce(on_cpu)
finish()
