"""PyTorch: the variables that torchrun gives a worker, or those that make torchrun itself span the gang."""

import os
from dataclasses import replace

from gangrun.frameworks.launch import Framework, NodeShare, ProcessPlan, program_of


class PyTorch(Framework):
    programs = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
    signs = ("torch.distributed", "torch.nn.parallel.DistributedDataParallel")
    imports = ("torch",)

    def plan(self, share: NodeShare) -> list[ProcessPlan]:
        # With one process a node, a torchrun inside a shell script can span the gang as well.
        if program_of(share.argv) in self.programs or share.procs == 1:
            return [_torchrun(share)]
        return [rank_plan(share, local_rank) for local_rank in range(share.procs)]


def rank_plan(share: NodeShare, local_rank: int) -> ProcessPlan:
    """With torchrun's variables. Every framework builds on it, since the in-job calls read them."""
    layout, run = share.layout, share.run
    rank, world_size = share.first_rank + local_rank, len(share.peers)
    identity = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": share.procs,
        "GROUP_RANK": share.node_rank,
        "GROUP_WORLD_SIZE": len(layout.seats),
        "NODE_RANK": share.node_rank,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
    }
    settings = {
        "MASTER_ADDR": layout.seats[0].address,
        "MASTER_PORT": str(layout.master_port),
        "TORCHELASTIC_RUN_ID": f"{run.job}-{run.uid}",
        "TORCHELASTIC_RESTART_COUNT": str(run.attempt - 1),
        "TORCHELASTIC_MAX_RESTARTS": str(share.spec.retries),
        # Rank 0 serves the store, on a new port each attempt.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        # ClearML shares its task through the folder three levels up, which is the job's own.
        "TORCHELASTIC_ERROR_FILE": os.path.join(share.run_folder, str(local_rank), "error.json"),
    }
    defaults = {
        "GLOO_SOCKET_IFNAME": share.seat.interface,
        # NCCL matches prefixes unless told otherwise: eth1 would also mean eth10.
        "NCCL_SOCKET_IFNAME": f"={share.seat.interface}",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    on_this_machine = sum(len(seat.ports) for seat in layout.seats if seat.address == share.seat.address)
    if on_this_machine > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    identity_text = {name: str(value) for name, value in identity.items()}
    return ProcessPlan(share.argv, local_rank, identity=identity_text, settings=settings, defaults=defaults)


def _torchrun(share: NodeShare) -> ProcessPlan:
    worker = rank_plan(share, 0)
    settings = {
        **worker.settings,
        "PET_NNODES": str(len(share.layout.seats)),
        "PET_NPROC_PER_NODE": str(share.procs),
        "PET_NODE_RANK": str(share.node_rank),
        "PET_MASTER_ADDR": worker.settings["MASTER_ADDR"],
        "PET_MASTER_PORT": worker.settings["MASTER_PORT"],
        "PET_RDZV_ID": worker.settings["TORCHELASTIC_RUN_ID"],
        # Or it would hand its workers the host's name, which peers may be unable to resolve.
        "PET_LOCAL_ADDR": share.seat.address,
        # Or it would kill ranks that are still saving after 30 s.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(30, round(share.spec.grace_s))),
    }
    if share.procs > 1:
        # Has it tag each line with the local rank, which the keeper reads.
        settings |= {"PET_TEE": "3", "PET_LOG_DIR": os.path.join(share.run_folder, "torchrun")}
    return replace(worker, ranks=share.procs, settings=settings)
