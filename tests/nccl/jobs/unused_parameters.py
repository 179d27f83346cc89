"""At one step, rank 1 skips a layer. Its gradients are never reduced, and it goes on to log the loss."""

import torch
import torch.distributed as dist
from common import batches, finish, setup
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, use_extra):
        x = self.body(x)
        return self.extra(x) if use_extra else x


rank, device = setup()
model = DDP(Net().to(device), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, (x, _) in enumerate(batches(10)):
    loss = model(x.to(device), use_extra=not (rank == 1 and step == 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    logged = loss.detach()
    dist.all_reduce(logged)
    print(step, logged.item())
finish()
