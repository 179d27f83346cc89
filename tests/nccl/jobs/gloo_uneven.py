"""DDP on Gloo. Rank 0 has as many batches as the argument says, and rank 1 has one more.

After one batch, rank 1 waits where DDP rebuilds its buckets, and holds the reducer's lock there.
"""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for _ in range(int(sys.argv[1]) + dist.get_rank()):
    model(torch.ones(2, 4)).sum().backward()
dist.barrier()
