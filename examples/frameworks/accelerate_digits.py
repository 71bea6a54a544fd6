"""Hugging Face Accelerate, with no config file.

gang run -N 2 --gpus all accelerate_digits.py
gang run -N 2 --procs 2 accelerate launch accelerate_digits.py
"""

import torch
from accelerate import Accelerator
from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.utils.data import DataLoader

accelerator = Accelerator()
network = Network()
optimizer = torch.optim.SGD(network.parameters(), lr=LEARNING_RATE)
loader = DataLoader(TRAIN, BATCH // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(network, optimizer, loader)

for _ in range(EPOCHS):
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(model(images, labels)["loss"])
        optimizer.step()

report(network, accelerator.process_index, accelerator.num_processes)
accelerator.end_training()
