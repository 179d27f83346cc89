"""After many calls that match, rank 2 broadcasts where the others reduce.

With "after-batch", the ranks have passed tensors round a ring with batch_isend_irecv before.
"""

import sys

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
size = dist.get_world_size()
x, received = torch.ones(64, device=device), torch.empty(64, device=device)
for _ in range(30):
    dist.all_reduce(x)
    if "after-batch" in sys.argv:
        ahead, behind = (rank + 1) % size, (rank - 1) % size
        ring = [dist.P2POp(dist.isend, x, ahead), dist.P2POp(dist.irecv, received, behind)]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
    torch.cuda.synchronize()
if rank == 2:
    dist.broadcast(x, src=0)  # here
else:
    dist.all_reduce(x)
print(x[0].item())
finish()
