"""FSDP: each rank holds a part of every weight.

gang run -N 2 fsdp_digits.py
"""

import os

import torch
import torch.distributed as dist
from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank, ranks = dist.get_rank(), dist.get_world_size()

network = fully_shard(Network(), mesh=mesh)
held = sum(parameter.to_local().numel() for parameter in network.parameters())
print(f"holding {held} of {sum(parameter.numel() for parameter in network.parameters())} weights")

optimizer = torch.optim.SGD(network.parameters(), lr=LEARNING_RATE)
loader = DataLoader(TRAIN, BATCH // ranks, sampler=DistributedSampler(TRAIN, shuffle=False))
for _ in range(EPOCHS):
    for images, labels in loader:
        optimizer.zero_grad()
        network(images.to(device), labels.to(device))["loss"].backward()
        optimizer.step()

report(network, rank, ranks)
dist.destroy_process_group()
