"""What must always hold. It judges by the committed records and by what really happens on the machines."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NoReturn

from gangrun.model.allocation import Allocation
from gangrun.model.files import Checkpoint, CheckpointId
from gangrun.model.job import Attempt, CauseKind, Job, JobState, Layout, Phase
from gangrun.model.node import Grant, NodeFacts
from gangrun.model.wire import Prepare, RunId
from gangrun.sim.faults.stage import Stage, label

BOOKED_TWICE = "nothing is booked twice"
PARTIAL_GANG = "no gang runs in part"
ONE_COMMITTER = "only the latest attempt commits"
JOB_LOST = "no acknowledged job is lost"
CHECKPOINT_LOST = "a kept checkpoint is whole"
TRUE_VERDICT = "verdicts are true"
IN_TURN = "a job starts only in its turn"
ASKED_ONCE = "a request is recorded, and made once"
ALL_ENDS = "once faults stop, everything ends"


class ViolationError(Exception):
    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(f'broke "{invariant}": {detail}')
        self.invariant = invariant


class Checker:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.capacities: dict[str, NodeFacts] = {}
        self.jobs: dict[str, Job] = {}
        """As last committed."""
        self.unpinned: set[str] = set()
        """Uids of jobs whose inherited checkpoints may be gone, because an ended job keeps none alive."""
        self._requests: dict[str, Allocation] = {}
        self._open: dict[str, Job] = {}
        self._acknowledged: dict[str, str] = {}
        self._prepared: set[tuple[RunId, str]] = set()
        self._restored: dict[RunId, CheckpointId | None] = {}
        self._trained: set[RunId] = set()
        self._to_blame: set[tuple[RunId, CauseKind, int | None]] = set()
        self._kept: set[tuple[str, str, CheckpointId]] = set()

    # What really happened.

    def acknowledged(self, job_ids: list[str], uid: str) -> None:
        for job_id in job_ids:
            if self._acknowledged.setdefault(job_id, uid) != uid or job_id not in self.jobs:
                _fail(JOB_LOST, f"job {job_id} was given out twice, or never stored")

    def asked(self, request: Allocation, *, twice: bool) -> None:
        if twice or request.key not in self._requests:
            _fail(ASKED_ONCE, f"{request.key} was made twice, or before it was stored")

    def prepared(self, order: Prepare) -> None:
        self._prepared.add((order.run, order.grant.node))

    def trained(self, run: RunId) -> None:
        self._trained.add(run)

    def may_blame(self, run: RunId, kind: CauseKind, rank: int | None = None) -> None:
        self._to_blame.add((run, kind, rank))

    def launched(
        self, order: Prepare, layout: Layout, restored: CheckpointId | None, beside: list[Prepare]
    ) -> None:
        run, spec, nodes = order.run, order.spec, [seat.node for seat in layout.seats]
        self._check_booking(order.grant.node, [(other.run, other.grant) for other in (*beside, order)], "run")
        attempts = self.jobs[run.job].attempts
        if len(attempts) < run.attempt or attempts[run.attempt - 1].layout != layout:
            _fail(PARTIAL_GANG, f"{label(run)} was launched before its start was committed")
        if not spec.min_nodes <= len(set(nodes)) == len(attempts[run.attempt - 1].grants) <= spec.max_nodes:
            _fail(PARTIAL_GANG, f"{label(run)} was launched on {nodes}")
        if late := [node for node in nodes if (run, node) not in self._prepared]:
            _fail(PARTIAL_GANG, f"{label(run)} was launched before {late[0]} was prepared")
        if self._restored.setdefault(run, restored) != restored:
            _fail(PARTIAL_GANG, f"the nodes of {label(run)} resume from different checkpoints")

    def waited_in_vain(self, order: Prepare) -> None:
        _fail(PARTIAL_GANG, f"{label(order.run)} was left on {order.grant.node} until a collective timed out")

    def found_deleted(self, run: RunId, saved: Checkpoint) -> None:
        job = self.jobs[run.job]
        if run.uid in self.unpinned and saved.prefix != job.store_prefix:
            self.may_blame(run, CauseKind.CHECKPOINT)
        elif job.active and job.active.number == run.attempt:
            _fail(CHECKPOINT_LOST, f"{label(run)} is to resume from step {saved.step}, which was deleted")

    # What the server committed.

    def committed(self, jobs: list[Job], in_memory: dict[str, Job]) -> None:
        befores = [self.jobs.get(job.id) for job in jobs]
        for job in jobs:
            self.jobs[job.id] = self._open[job.id] = job
            if job.state.final:
                del self._open[job.id]
        for before, job in zip(befores, jobs, strict=True):
            if before and (before.uid != job.uid or len(before.attempts) > len(job.attempts)):
                _fail(JOB_LOST, f"the record of job {job.id} was overwritten")
            if before is None or before.state != job.state:
                self._stage.tell("server", f"job {job.id} is {job.state}")
            self._check_checkpoints(before, job)
            self._check_attempts(before, job)
        if jobs:
            self._check_bookings()
        if self._open.keys() != in_memory.keys():
            _fail(
                JOB_LOST, f"jobs {sorted(self._open.keys() ^ in_memory.keys())} are in memory or on disk only"
            )
        for job_id, job in in_memory.items():
            if job != self._open[job_id]:
                _fail(JOB_LOST, f"job {job_id} was changed and not saved")

    def recorded(self, requests: dict[str, Allocation], in_memory: dict[str, Allocation]) -> None:
        self._requests = requests
        if requests != in_memory:
            _fail(ASKED_ONCE, "a request was changed and not saved")
        held: Counter[str] = Counter()
        for request in requests.values():
            if not request.released:
                held[request.job] += request.nodes - len(request.gone)
                if held[request.job] > self.jobs[request.job].spec.max_nodes:
                    _fail(ASKED_ONCE, f"job {request.job} has asked for more nodes than it can use")

    def finished(self, leftovers: Iterable[str], why: Callable[[str], str]) -> None:
        for job in self._open.values():
            _fail(ALL_ENDS, f"job {job.id} is still {job.state} ({why(job.id)})")
        for leftover in leftovers:
            _fail(ALL_ENDS, leftover)

    def _check_bookings(self) -> None:
        by_node: defaultdict[str, list[tuple[RunId, Grant]]] = defaultdict(list)
        running: Counter[str] = Counter()
        for job in self._open.values():
            if attempt := job.active:
                for grant in attempt.grants:
                    by_node[grant.node].append((RunId(job.id, job.uid, attempt.number), grant))
                if job.array and job.array.limit:
                    running[job.array.array] += 1
                    if running[job.array.array] > job.array.limit:
                        _fail(IN_TURN, f"array {job.array.array} runs more jobs than its limit")
        for node, grants in by_node.items():
            self._check_booking(node, grants, "are booked")

    def _check_booking(self, node: str, grants: list[tuple[RunId, Grant]], verb: str) -> None:
        facts = self.capacities[node]
        gpus = [gpu for _, grant in grants for gpu in grant.gpus]
        if (
            len(gpus) != len({gpu.id for gpu in facts.gpus}.intersection(gpus))
            or sum(grant.millicpus for _, grant in grants) > facts.millicpus
            or sum(grant.mem_bytes for _, grant in grants) > facts.mem_bytes
            or len({run.job for run, _ in grants}) < len(grants)
        ):
            _fail(BOOKED_TWICE, f"{' and '.join(label(run) for run, _ in grants)} {verb} on {node} at once")

    def _check_checkpoints(self, before: Job | None, job: Job) -> None:
        for saved in job.checkpoints:
            key = (job.id, saved.prefix, saved.id)
            if key in self._kept:
                continue
            self._kept.add(key)
            if before is None or before.active is None or before.active.number != saved.id.attempt:
                _fail(ONE_COMMITTER, f"attempt {saved.id.attempt} of job {job.id} committed after its end")
            whole = dict.fromkeys(range(before.active.world_size), saved.step)
            if self._stage.store.parts.get((saved.prefix, saved.id)) != whole:
                _fail(CHECKPOINT_LOST, f"job {job.id} committed step {saved.step} without every rank's part")

    def _check_attempts(self, before: Job | None, job: Job) -> None:
        earlier = before.attempts if before else []
        if any(attempt.phase is not Phase.ENDED for attempt in job.attempts[:-1]):
            _fail(ONE_COMMITTER, f"job {job.id} has two attempts at once")
        if len(job.attempts) > len(earlier):
            self._check_turn(before, job)
        for attempt in job.attempts[max(0, len(earlier) - 1) :]:
            known = attempt.number <= len(earlier) and earlier[attempt.number - 1].phase is Phase.ENDED
            if attempt.phase is Phase.ENDED and not known:
                self._check_verdict(job, attempt)
        last = RunId(job.id, job.uid, len(job.attempts))
        if job.outcome is JobState.SUCCEEDED and last not in self._trained:
            _fail(TRUE_VERDICT, f"job {job.id} succeeded before its last step")

    def _check_turn(self, before: Job | None, job: Job) -> None:
        if before and before.pause and job.pause:
            _fail(IN_TURN, f"job {job.id} was started while {job.pause}")
        for other in before.awaiting if before and not before.state.final else ():
            if self.jobs[other].state is not JobState.SUCCEEDED:
                _fail(IN_TURN, f"job {job.id} was started before job {other} had succeeded")

    def _check_verdict(self, job: Job, attempt: Attempt) -> None:
        cause, run = attempt.cause, RunId(job.id, job.uid, attempt.number)
        if cause is None or cause.kind is CauseKind.NODE or "not prepared within" in cause.message:
            return
        if not {(run, cause.kind, cause.rank), (run, cause.kind, None)} & self._to_blame:
            _fail(TRUE_VERDICT, f"{label(run)} was charged with what it did not do: {attempt.reason}")


def _fail(invariant: str, detail: str) -> NoReturn:
    raise ViolationError(invariant, detail)
