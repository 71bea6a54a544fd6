"""Who takes part in which trial, and the aim that each measure is held to."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.launchers.gangrun import Gangrun
from benchmarks.launchers.ray import Ray
from benchmarks.launchers.slurm import Slurm, TunedSlurm
from benchmarks.launchers.torch import Bare, StaticTorchrun, Torchrun, TunedTorchrun
from benchmarks.trials import launching, standing, training

OURS = "gangrun"
LAUNCHERS = {
    OURS: Gangrun,
    "bare": Bare,
    "torchrun-tuned": TunedTorchrun,
    "torchrun-static": StaticTorchrun,
    "torchrun-stock": Torchrun,
    "slurm-tuned": TunedSlurm,
    "slurm-stock": Slurm,
    "ray": Ray,
}
_TORCHRUN = ("torchrun-tuned", "torchrun-stock")
_SLURM = ("slurm-tuned", "slurm-stock")


class Trial(NamedTuple):
    run: Callable
    peers: tuple[str, ...]
    spares: int = 0


TRIALS = {
    "worker": Trial(training.worker, _TORCHRUN),
    "shrunk": Trial(training.shrunk, _TORCHRUN),
    "spare": Trial(launching.spare, _SLURM, spares=1),
    "cold": Trial(training.cold, ("bare", "torchrun-static", "torchrun-stock")),
    "start": Trial(launching.start, (*_SLURM, "ray")),
    "handover": Trial(launching.handover, _SLURM),
    "jobs": Trial(launching.jobs, (*_SLURM, "ray")),
    "speed": Trial(training.speed, ("bare",)),
    "goodput": Trial(training.goodput, ("torchrun-tuned",)),
    "status": Trial(standing.status, ("ray", "slurm-tuned")),
    "idle": Trial(standing.idle, ("ray", "slurm-stock")),
}


class Measure(NamedTuple):
    title: str
    unit: str = "s"
    against: str | None = None
    """The peer that the aim refers to. With none, the aim is a figure."""
    aim: float | None = None
    """How many times better than that peer; or the worst figure allowed."""
    more_is_better: bool = False


MEASURES = {
    "worker": Measure("Worker killed → next DDP step", "s", "torchrun-tuned", 7),
    "shrunk": Measure("Node killed → next DDP step, shrunk", "s", "torchrun-tuned", 5),
    "spare": Measure("Node killed → ranks restarted, with a spare", "s", "slurm-tuned", 20),
    "cold": Measure("Submit → first DDP step, cold", "s", "bare", 1 / 1.1),
    "start": Measure("Shell command → all ranks started", "s", "slurm-tuned", 2),
    "connected": Measure("The same from a connected client (Slurm: `srun`)", "s", "slurm-tuned", 1),
    "handover": Measure("One gang ends → the next has started", "s", "slurm-tuned", 4),
    "jobs": Measure("{jobs} one-node jobs on 8 slots, from Python", "s", "slurm-tuned", 4),
    "speed": Measure("A training step, with logging and monitoring", "ms", "bare", 1 / 1.01),
    "goodput": Measure("Goodput over {goodput_time:g} s of faults", "%", aim=0.95, more_is_better=True),
    "kept": Measure("Steps kept in that time", "/s", more_is_better=True),
    "status": Measure("`gang ps` with {finished_jobs:,} finished jobs", "s", "ray", 5),
    "head memory": Measure("Idle memory (PSS), head", "MiB", aim=130 << 20),
    "node memory": Measure("Idle memory (PSS), node", "MiB", aim=45 << 20),
    "head cpu": Measure("Idle CPU, head", "% of a core"),
    "node cpu": Measure("Idle CPU, node", "% of a core"),
}
