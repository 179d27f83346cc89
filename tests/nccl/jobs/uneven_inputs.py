"""Rank 1 has fewer batches. The argument chooses the line at which the others come to wait."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import batches, finish, network, setup
from torch.nn.parallel import DistributedDataParallel as DDP

waits_in = sys.argv[1]
rank, device = setup()
model = DDP(network().to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = torch.zeros(2, device=device)
fewer = 15 if waits_in == "queue" else 5  # DDP waits for its own timers in each of the first ten steps.
for x, y in batches(fewer if rank == 1 else 400, pin_memory=True):
    x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if waits_in == "item":
        running = loss.item()
    elif waits_in == "print":
        print(loss)
    elif waits_in == "format":
        message = f"loss {loss:.4f}"
    elif waits_in == "synchronize":
        torch.cuda.synchronize()
    elif waits_in == "branch":  # noqa: SIM102  The wait must be on a line of its own.
        if not torch.isfinite(loss):
            message = "the loss is not finite"
    # Otherwise the script never waits: DDP's timers do, or a launch once the queue is full.
dist.all_reduce(total)
print("total", total.tolist())
finish()
