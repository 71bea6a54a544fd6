"""The administrator's settings. They change without a restart."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gangrun.model.spec import Name

Span = Annotated[float, Meta(gt=0, le=1e9)]


class QueuePolicy(Struct, frozen=True, kw_only=True):
    max_nodes: Annotated[int, Meta(ge=1)] | None = None
    max_time_s: Span | None = None
    preemptible: Literal["optional", "default", "always"] = "optional"
    window: str | None = None


class Timeouts(Struct, frozen=True, kw_only=True):
    node_lost_s: Span = 30
    """A silent node is given up after this long."""
    gang_lost_s: Span = 600
    """A gang whose nodes are all silent may well be training, and must not get a second writer soon."""
    prepare_s: Span = 1800


class Policy(Struct, frozen=True, kw_only=True):
    queues: dict[Name, QueuePolicy] = {}
    timeouts: Timeouts = field(default_factory=Timeouts)
