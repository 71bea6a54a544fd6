"""The same training, made resumable, preemptible and elastic by `gangrun.steps`.

    gang run -N 2:4 --preemptible steps_digits.py

However often it is interrupted, at one world size it ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gangrun

BATCH = 96


def train(steps: int, pause: float, crash_at: int | None) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)

    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in gangrun.steps(steps, {"model": model, "optimizer": optimizer}):
        batch = torch.randint(len(train_x), (BATCH // world_size,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
        loss.backward()
        optimizer.step()
        gangrun.log({"loss": loss}, step=step)
        time.sleep(pause)
        if step == crash_at and rank == 1 and gangrun.info().attempt == 1:
            raise RuntimeError("a test failure")
        if step % 50 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.4f} on {world_size} ranks")

    network.eval()
    with torch.no_grad():
        accuracy = (network(test_x).argmax(1) == test_y).float().mean().item()
        weights = nn.utils.parameters_to_vector(network.parameters()).numpy().tobytes()
    print(f"test accuracy {accuracy:.4f}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
    if rank == 0:
        torch.save(network.state_dict(), os.path.join(os.environ.get("GANG_OUTPUT_DIR", "."), "model.pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--pause", type=float, default=0, help="seconds a step, to leave time to stop it")
    parser.add_argument("--crash-at", type=int, help="the step at which rank 1 fails, once")
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(options.steps, options.pause, options.crash_at)
    dist.destroy_process_group()
