"""Healthy: a CUDA graph's capture lasts long enough to be sampled, with unretired calls in the recorder.

A query of an event from another thread, such as the agent's, would make the capture fail.
"""

import torch
import torch.distributed as dist
from common import finish, setup, work_on_the_host

rank, device = setup(eager=True)
x = torch.ones(4, device=device)
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    gathered = torch.ops._c10d_functional.all_gather_into_tensor(x, 2, dist.group.WORLD.group_name)
    torch.ops._c10d_functional.wait_tensor(gathered).sum()
torch.cuda.synchronize()

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    # Functional collectives that are issued during a capture are recorded, and never retired.
    gathered = torch.ops._c10d_functional.all_gather_into_tensor(x, 2, dist.group.WORLD.group_name)
    total = torch.ops._c10d_functional.wait_tensor(gathered).sum()
    work_on_the_host()
x.fill_(rank + 1)
graph.replay()
assert total.item() == 12
del graph  # A communicator cannot be destroyed while a graph holds its calls.
finish()
