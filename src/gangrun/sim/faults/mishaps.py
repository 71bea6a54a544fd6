"""Faults that strike from outside. Those of messages, commits and preparing are rolled where they happen."""

from collections.abc import Callable

from gangrun.model.job import CauseKind
from gangrun.model.wire import ExitKind, RankExit
from gangrun.sim.faults.machine import Machine, Site
from gangrun.sim.faults.stage import label


def strike(site: Site) -> None:
    stage = site.stage
    weights = [stage.weight(mishap.__name__) * share for mishap, share in _MISHAPS]
    machines = [machine for machine in site.machines.values() if not machine.gone]
    if not (any(weights) and machines):
        return
    # Busy machines more often, as that is where there is something to break.
    machine = stage.dice.choices(machines, [1 + 3 * len(machine.keepers) for machine in machines])[0]
    stage.dice.choices(_MISHAPS, weights)[0][0](site, machine)


def _server_crash(site: Site, _: Machine) -> None:
    site.server.crash("it crashes", site.stage.span(0.1, 300), quietly=site.stage.dice.random() < 0.3)


def _agent_crash(site: Site, machine: Machine) -> None:
    site.stage.tell(machine.name, "FAULT: its agent is killed")
    machine.stop_agent(site.stage.span(0.1, 100))
    if site.stage.strikes("lost identity", 0.1):
        site.stage.tell(machine.name, "FAULT: its agent's identity is deleted")
        machine.lose_identity()


def _node_crash(site: Site, machine: Machine) -> None:
    stage = site.stage
    machine.gone |= not machine.durable and stage.dice.random() < 0.6
    stage.tell(machine.name, f"FAULT: it crashes{', for good' if machine.gone else ''}")
    machine.crash(stage.span(1, 300))
    if stage.strikes("wiped disk", 0.15):
        stage.tell(machine.name, "FAULT: its disk is wiped")
        machine.keepers, machine.folders = {}, {}
        machine.lose_identity()


def _notice(site: Site, machine: Machine) -> None:
    if machine.agent:
        site.stage.tell(machine.name, "FAULT: its agent is told to leave")
        machine.agent.leave()
        if site.stage.dice.random() < 0.3:
            site.stage.after(site.stage.span(0.1, 30), lambda: _node_crash(site, machine))


def _partition(site: Site, first: Machine) -> None:
    stage = site.stage
    seconds, from_peers = stage.span(1, 900), stage.dice.random() < 0.4
    share = 0 if from_peers else stage.dice.choice((0, 0.5, 1))
    for machine in site.machines.values():
        if machine is first or stage.dice.random() < share:
            whom = "everyone" if from_peers else "the server"
            stage.tell(machine.name, f"FAULT: it is cut off from {whom} for {seconds:.1f} s")
            machine.cut_off(seconds, from_peers=from_peers)


def _sickness(site: Site, machine: Machine) -> None:
    if agent := machine.agent:
        site.stage.tell(machine.name, "FAULT: it fails a health check")
        agent.set_problem("the disk is full")
        site.stage.after(site.stage.span(1, 200), lambda: agent.set_problem(None))


def _rank_failure(site: Site, machine: Machine) -> None:
    dice = site.stage.dice
    if not (keepers := [keeper for keeper in machine.keepers.values() if keeper.working]):
        return
    keeper = dice.choice(keepers)
    rank, training = dice.choice(keeper.ranks), keeper.training
    assert training is not None
    if keeper.order.spec.hang_timeout_s and training.hung_rank is None and dice.random() < 0.5:
        site.stage.tell(machine.name, f"FAULT: rank {rank} of {label(keeper.order.run)} hangs")
        site.checker.may_blame(keeper.order.run, CauseKind.HANG)
        training.hung_rank = rank
    elif dice.random() < 0.5:
        training.fail(keeper, RankExit(rank=rank, kind=ExitKind.SIGNAL, message="killed by SIGSEGV"))
    else:
        training.fail(
            keeper, RankExit(rank=rank, kind=ExitKind.ERROR, message="CUDA error", exception="Error")
        )


def _damage(site: Site, _: Machine) -> None:
    points = [(job, job.resume_point) for job in site.checker.jobs.values() if not job.state.final]
    for job, saved in points:
        if saved and site.stage.dice.random() < 0.5:
            site.stage.tell("store", f"FAULT: job {job.id}'s checkpoint at step {saved.step} is damaged")
            site.stage.store.damaged.add((saved.prefix, saved.id))


_MISHAPS: list[tuple[Callable[[Site, Machine], None], float]] = [
    (_server_crash, 2),
    (_agent_crash, 2),
    (_node_crash, 2),
    (_notice, 1),
    (_partition, 2),
    (_sickness, 0.5),
    (_rank_failure, 3),
    (_damage, 2),
]
