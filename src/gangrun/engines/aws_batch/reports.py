"""From Batch's descriptions of a job and its nodes to what the server needs to know."""

from typing import Any

from gangrun.model.allocation import NodeReport, NodeState

FINAL = ("SUCCEEDED", "FAILED")
UNPLACED = ("SUBMITTED", "PENDING", "RUNNABLE")
_NO_INSTANCES = "waiting for instances; if that lasts, check the compute environment's size and EC2's quotas"


def node_report(job: dict[str, Any], node: dict[str, Any] | None) -> NodeReport:
    """A job stays RUNNING, and may succeed, whatever becomes of a child. Only its own record tells."""
    status = node["status"] if node else None
    if status == "RUNNING":  # Even once the job has ended: its children are only then told to stop.
        return NodeReport(NodeState.RUNNING)
    if node and status in FINAL:
        return _ended(node)
    if job["status"] in FINAL:
        return _ended(job)
    if job["status"] in UNPLACED:
        said = job.get("statusReason") or (_NO_INSTANCES if job["status"] == "RUNNABLE" else "")
        return NodeReport(NodeState.WAITING, ": ".join(filter(None, (job["status"], said))))
    return NodeReport(NodeState.WAITING, "STARTING: Batch starts the main node, and then the others")


def _ended(record: dict[str, Any]) -> NodeReport:
    container, said = record.get("container", {}), record.get("statusReason", "")
    code = container.get("exitCode")
    parts = (said, container.get("reason"), None if code is None else f"exit status {code}")
    reason = "; ".join(filter(None, parts)) or record["status"]
    if stream := container.get("logStreamName"):
        reason += f" (log stream {stream})"
    return NodeReport(NodeState.ENDED, reason, preempted=said.startswith("Host EC2"))
