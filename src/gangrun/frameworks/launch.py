"""What a framework is given, and what it gives back."""

from dataclasses import dataclass, field
from functools import cached_property

from gangrun.model.job import Layout, Seat
from gangrun.model.spec import JobSpec
from gangrun.model.wire import RunId


@dataclass(frozen=True)
class NodeShare:
    """One node's view of a gang that is about to start."""

    run: RunId
    spec: JobSpec
    layout: Layout
    node_rank: int
    argv: list[str]
    """The job's command, with its Python filled in."""
    run_folder: str

    @property
    def seat(self) -> Seat:
        return self.layout.seats[self.node_rank]

    @property
    def procs(self) -> int:
        return len(self.seat.ports)

    @cached_property
    def first_rank(self) -> int:
        return sum(len(seat.ports) for seat in self.layout.seats[: self.node_rank])

    @cached_property
    def peers(self) -> list[str]:
        return [endpoint(seat.address, port) for seat in self.layout.seats for port in seat.ports]


@dataclass(frozen=True)
class ProcessPlan:
    argv: list[str]
    local_rank: int
    ranks: int = 1
    """More than one for a launcher that starts the node's ranks itself."""
    identity: dict[str, str] = field(default_factory=dict)
    """Variables that nothing overrides."""
    settings: dict[str, str] = field(default_factory=dict)
    """Variables that `--env` overrides."""
    defaults: dict[str, str] = field(default_factory=dict)
    """Variables that the agent's own environment overrides too."""


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
