"""DeepSpeed with ZeRO stage 1. It needs no host file and no ssh.

gang run -N 2 deepspeed deepspeed_digits.py
"""

import argparse

import deepspeed
import torch
from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
arguments = parser.parse_args()

network = Network()
config = {
    "train_batch_size": BATCH,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(network.parameters(), lr=LEARNING_RATE)
engine, *_ = deepspeed.initialize(args=arguments, model=network, optimizer=optimizer, config=config)

loader = DataLoader(TRAIN, BATCH // engine.world_size, sampler=DistributedSampler(TRAIN, shuffle=False))
for _ in range(EPOCHS):
    for images, labels in loader:
        engine.backward(engine(images.to(engine.device), labels.to(engine.device))["loss"])
        engine.step()

report(network, engine.global_rank, engine.world_size)
torch.distributed.destroy_process_group()
