"""Really hangs: only rank 0 logs, and its logging is a collective."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def log_loss(loss):
    dist.all_reduce(loss)
    print(f"mean loss {loss.item() / dist.get_world_size():.3f}")


def train(model, steps):
    for _ in range(steps):
        loss = model(torch.randn(8, 16)).square().mean()
        loss.backward()
    if dist.get_rank() == 0:
        log_loss(loss.detach())
    dist.barrier()


dist.init_process_group("gloo")
train(DistributedDataParallel(torch.nn.Linear(16, 4)), steps=3)
