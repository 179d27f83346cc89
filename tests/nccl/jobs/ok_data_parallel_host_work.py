"""Healthy: between two steps of DataParallel, one thread works on the host while the GPUs are idle."""

import torch
import torch.nn.functional as F
from common import batches, network, work_on_the_host

model = torch.nn.DataParallel(network().cuda(), device_ids=[0, 1])
for step, (x, y) in enumerate(batches(4)):
    loss = F.cross_entropy(model(x.cuda()), y.cuda())
    loss.backward()
    print(loss.item())
    if step == 1:
        work_on_the_host()
print("DONE")
