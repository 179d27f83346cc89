"""Healthy: the ranks swap tensors with batch_isend_irecv. Later, rank 0 computes while the other waits."""

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
mine, theirs = torch.ones(64, 64, device=device), torch.empty(64, 64, device=device)
dist.barrier()
ops = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
for request in dist.batch_isend_irecv(ops):
    request.wait()
dist.barrier()
if rank == 0:
    score = (mine @ theirs).sum().item()
finish()
