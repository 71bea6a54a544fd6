"""Priority, then age."""

from collections.abc import Iterator

import msgspec

from gangrun.core.cluster import Cluster, LiveNode
from gangrun.core.scheduling.decisions import Decision, Launch
from gangrun.model.api import Explanation
from gangrun.model.job import Job, Usage
from gangrun.model.node import Grant
from gangrun.model.policy import Policy
from gangrun.model.spec import JobSpec


class Scheduler:
    """Reads the cluster and never changes it."""

    def __init__(self, cluster: Cluster, usage: list[Usage]) -> None:
        self._cluster = cluster
        self._waiting: dict[str, Job] = {}

    def admit(self, spec: JobSpec, user: str) -> tuple[JobSpec, list[str]]:
        """The spec with its queue's policy applied, and warnings. Raises InvalidError to refuse it."""
        return msgspec.structs.replace(spec, preemptible=bool(spec.preemptible)), []

    def check_policy(self, policy: Policy) -> None:
        """Raises InvalidError to refuse it."""

    def policy_changed(self) -> None:
        pass

    def job_changed(self, job: Job) -> None:
        if job.schedulable:
            self._waiting[job.id] = job
        else:
            self._waiting.pop(job.id, None)

    def node_changed(self, name: str) -> None:
        """Its status, facts or grants changed, or it is gone."""

    def decide(self) -> Iterator[Decision]:
        """Called after every event. Each decision is carried out, and its changes told, before the next."""
        for job in sorted(self._waiting.values(), key=lambda j: (not j.restarting, -j.spec.priority, j.serial)):
            grants = [grant for node in self._cluster.nodes.values() if (grant := _grant(job, node))]
            if len(grants) >= job.spec.min_nodes:
                yield Launch(job, grants[: job.spec.max_nodes])

    def wake_at(self) -> float | None:
        """When time alone could change a decision."""
        return None

    def has_room_without(self, job: Job, nodes: list[str]) -> bool:
        """Whether the ready nodes other than these could hold the job, were they idle."""
        others = [node for node in self._cluster.nodes.values() if node.ready and node.name not in nodes]
        return len(others) >= job.spec.min_nodes

    def explain(self, job: Job, *, brief: bool = False) -> Explanation:
        """For a schedulable job. With `brief`, only `reason`, cheaply enough for a long listing."""
        return Explanation(reason="waiting for nodes")

    def queue_names(self) -> list[str]:
        joined = {queue for node in self._cluster.nodes.values() for queue in node.record.facts.queues}
        return sorted({"default", *joined, *self._cluster.policy.queues})


def _grant(job: Job, node: LiveNode) -> Grant | None:
    spec = job.spec
    gpus = len(node.record.facts.gpus) if spec.gpus == "all" else spec.gpus
    procs = spec.procs or gpus or 1
    fits = len(node.free_gpus) >= gpus and node.free_millicpus >= 1000 * procs
    if node.ready and fits and spec.queue in node.record.facts.queues:
        return Grant(node.name, procs, 1000 * procs, 0, node.free_gpus[:gpus])
    return None
