"""DDP with 20 ms steps, in which a sleep stands for the GPU. Usage: train.py MARKS [CHECKPOINT_EVERY]

Under gangrun it logs, asks whether to stop and checkpoints through gangrun. Elsewhere it does the least that
survives a restart: one file in a shared folder.
"""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEP_S = 0.02
UNDER_GANGRUN = "GANG_JOB_ID" in os.environ
if UNDER_GANGRUN:
    import gangrun

marks_path, every = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
marks = marks_path.open("a", buffering=1)
shared_file = marks_path.with_suffix(".pt")


def load():
    if UNDER_GANGRUN:
        saved = gangrun.last_checkpoint()
        return torch.load(saved.path / "state.pt") if saved else None
    return torch.load(shared_file) if shared_file.exists() else None


def save(state):
    if UNDER_GANGRUN:
        with gangrun.checkpoint(state["step"]) as folder:
            if rank == 0:
                torch.save(state, folder / "state.pt")
    elif rank == 0:
        torch.save(state, shared_file.with_suffix(".new"))
        shared_file.with_suffix(".new").replace(shared_file)


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
marks.write(f"start {time.time()} {os.getpid()} {rank} {socket.gethostname()}\n")
model = torch.nn.Linear(64, 64)
state = load()
if state:
    model.load_state_dict(state["model"])
ddp = DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.01)

for step in range(state["step"] + 1 if state else 0, sys.maxsize):
    began = time.time()
    time.sleep(STEP_S)
    loss = ddp(torch.randn(8, 64)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        marks.write(f"step {time.time()} {os.getpid()} {step} {began} {size}\n")
    print(f"step {step} loss {loss.item():.4f}", flush=True)
    if UNDER_GANGRUN:
        gangrun.log({"loss": loss.item()}, step=step)
        if gangrun.should_stop():
            break
    if every and step % every == every - 1:
        save({"step": step, "model": model.state_dict()})
