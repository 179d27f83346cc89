"""Each rank opens a call on another group, and makes the second one later.

Between the two it "works" on the host, which is healthy, or it "waits" for the first call, which is not.
"""

import sys

import torch
import torch.distributed as dist
from common import finish, setup, work_on_the_host

rank, device = setup(eager=True)
groups = [dist.new_group(), dist.new_group()]
tensors = [torch.ones(64, device=device) for _ in groups]
for x, group in zip(tensors, groups, strict=True):
    dist.all_reduce(x, group=group)  # NCCL connects here, so that the later calls return at once.
torch.cuda.synchronize()
first = dist.all_reduce(tensors[rank], group=groups[rank], async_op=True)
if "works" in sys.argv:
    work_on_the_host()
else:
    first.wait()
    print(tensors[rank][0].item())
second = dist.all_reduce(tensors[1 - rank], group=groups[1 - rank], async_op=True)
first.wait()
second.wait()
torch.cuda.synchronize()
finish()
