"""The same training, able to survive crashes, lost nodes and preemption, and to change size.

    gang run -N 2:4 --preemptible resumable.py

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


def train(steps: int, save_every: int, pause: float) -> None:
    me = gangrun.info()
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)

    torch.ones(1).sqrt()  # On a CPU, the first square root may be inexact if several threads compute it.
    torch.manual_seed(me.rank)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    saved = gangrun.last_checkpoint()
    if saved:
        state = torch.load(saved.path / "state.pt")
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        random_state = saved.path / f"random-{me.rank}.pt"
        if random_state.exists():  # the gang may have grown
            torch.set_rng_state(torch.load(random_state))
    # Otherwise DDP regroups its buckets after the first step, which changes the rounding on resume.
    model = DistributedDataParallel(network, find_unused_parameters=True)

    for step in range(saved.step + 1 if saved else 0, steps):
        # The batch follows from the step, so no data loader's position needs saving.
        batch = torch.randperm(len(train_x), generator=torch.Generator().manual_seed(step))[:BATCH]
        mine = batch[me.rank :: me.world_size]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(train_x[mine]), train_y[mine])
        loss.backward()
        optimizer.step()
        time.sleep(pause)

        stop = gangrun.should_stop()
        if stop or step % save_every == 0:
            with gangrun.checkpoint(step) as folder:
                torch.save(torch.get_rng_state(), folder / f"random-{me.rank}.pt")
                if me.rank == 0:
                    state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state, folder / "state.pt")
                    print(f"step {step}: loss {loss.item():.4f} on {me.world_size} ranks")
        if stop:
            return

    network.eval()
    with torch.no_grad():
        accuracy = (network(test_x).argmax(1) == test_y).float().mean().item()
        weights = nn.utils.parameters_to_vector(network.parameters()).numpy().tobytes()
    print(f"test accuracy {accuracy:.4f}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
    if me.rank == 0:
        torch.save(network.state_dict(), os.path.join(os.environ.get("GANG_OUTPUT_DIR", "."), "model.pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument(
        "--pause", type=float, default=0, help="seconds a step, to leave time to interrupt it"
    )
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(options.steps, options.save_every, options.pause)
    dist.destroy_process_group()
