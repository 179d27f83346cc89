"""The ranks poll their "work" or an "event" without a pause. With "odd", rank 2's call is of another size."""

import sys

import torch
import torch.distributed as dist
from common import finish, setup

rank, device = setup()
x = torch.ones(64, 64, device=device)
dist.all_reduce(x)
x = x @ x
work = dist.all_reduce(x[:32] if rank == 2 and "odd" in sys.argv else x, async_op=True)  # here
if "event" in sys.argv:
    work.wait()
    event = torch.cuda.Event()
    event.record()
    while not event.query():
        pass
while not work.is_completed():
    pass
finish()
