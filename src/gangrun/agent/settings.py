"""How an agent is set up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    data: Path
    name: str
    server: str
    token: str
    queues: tuple[str, ...] = ("default",)
    labels: dict[str, str] = field(default_factory=dict)
    # None means: detect.
    cpus: float | None = None
    mem_bytes: int | None = None
    gpus: tuple[str, ...] | None = None

    interfaces: tuple[str, ...] = ()
    """Shell-style patterns; none means all."""
    ports: range | None = None
    advertise: str | None = None
    """An address that forwards `ports` to it, which it offers in place of its own."""
    container_runtime: str | None = None
    in_image: bool = False
    """An engine runs it in its job's image, so it starts no container."""
    run_as: str | None = None
    """A Unix account for all jobs, or `submitter`. None: the agent's own."""
    health_check: str | None = None
    health_interval_s: float = 10.0
    one_job: bool = False
    """An engine started it, and the server dismisses it."""
    own_fields: dict[str, Any] = field(default_factory=dict)
    """Fields of a job's spec that this node decides for itself, whatever the server says."""
    private: bool = False
    """Every job is its own user's."""
    tethered: bool = False
    """No agent will come after this one, so its jobs end when it does, however it does."""
