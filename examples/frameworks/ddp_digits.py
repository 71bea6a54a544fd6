"""DistributedDataParallel, with or without torchrun.

gang run -N 2 --procs 2 ddp_digits.py
gang run -N 2 torchrun --nproc-per-node 2 ddp_digits.py
"""

import os

import torch
import torch.distributed as dist
from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()

network = Network().to(device)
model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
loader = DataLoader(TRAIN, BATCH // ranks, sampler=DistributedSampler(TRAIN, shuffle=False))
for _ in range(EPOCHS):
    for images, labels in loader:
        optimizer.zero_grad()
        model(images.to(device), labels.to(device))["loss"].backward()
        optimizer.step()

report(network, rank, ranks)
dist.destroy_process_group()
