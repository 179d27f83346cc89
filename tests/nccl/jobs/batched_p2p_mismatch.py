"""A ring of batch_isend_irecv, in which rank 1 once passes the wrong way round."""

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
size = dist.get_world_size()
mine, theirs = torch.ones(1 << 20, device=device), torch.empty(1 << 20, device=device)
dist.barrier()
for step in range(10):
    way = (-1) ** (step + (rank == 1 and step == 6))
    ops = [
        dist.P2POp(dist.isend, mine, (rank + way) % size),
        dist.P2POp(dist.irecv, theirs, (rank - way) % size),
    ]
    for request in dist.batch_isend_irecv(ops):
        request.wait()
    torch.cuda.synchronize()
finish()
