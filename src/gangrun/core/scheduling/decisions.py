"""What the scheduler can ask of the lifecycle."""

from msgspec import Struct

from gangrun.model.job import Job, StopKind
from gangrun.model.node import Grant


class Launch(Struct, frozen=True):
    job: Job
    grants: list[Grant]
    """By node rank: on distinct ready nodes, within what each has free."""
    passed: list[str] = []
    """For `Attempt.passed`."""


class StopJob(Struct, frozen=True):
    """Stop a gang together. The job then waits again."""

    job: Job
    kind: StopKind
    message: str
    for_job: str | None = None
    requeued_at: float | None = None
    """Set if it does not keep its place."""


class BuildAhead(Struct, frozen=True):
    job: Job
    nodes: list[str]


Decision = Launch | StopJob | BuildAhead
