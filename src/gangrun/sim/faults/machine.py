"""A machine: its disk, its processes and its cable."""

from gangrun.model import wire
from gangrun.model.files import CheckpointId
from gangrun.model.job import CauseKind, Layout
from gangrun.model.node import NodeFacts
from gangrun.model.wire import RunId
from gangrun.sim.faults.agent import Agent
from gangrun.sim.faults.checker import Checker
from gangrun.sim.faults.network import End, Link
from gangrun.sim.faults.server import Server
from gangrun.sim.faults.stage import Stage, label
from gangrun.sim.faults.training import Keeper, Script, Training


class Site:
    """What the machines have in common."""

    def __init__(self, stage: Stage, checker: Checker, server: Server) -> None:
        self.stage, self.checker, self.server = stage, checker, server
        self.machines: dict[str, Machine] = {}
        """By address."""
        self.sure_nodes = 0
        """How many a gang can always get in the end."""
        self.engine = False
        self.scripts: dict[str, Script] = {}
        """By the command that runs each."""
        self.trainings: dict[RunId, Training] = {}


class Machine:
    def __init__(self, site: Site, number: int, facts: NodeFacts, *, durable: bool, name: str = "") -> None:
        self._site, self._stage = site, site.stage
        self.name, self.facts = name or f"n{number}", facts
        self.only_for: str | None = None
        """The one job that its agent's token serves."""
        self.address = wire.Address(f"192.0.2.{number}", "eth0")
        self.durable = durable
        """It is sure to come back from a crash."""
        self.gone = False
        self.agent: Agent | None = None
        self.agent_id, self.incarnation = self.name, 0
        self.keepers: dict[RunId, Keeper] = {}
        self.folders: dict[RunId, bool] = {}
        self._no_server_until = self._no_peers_until = 0.0
        site.machines[self.address.ip] = self
        site.checker.capacities[self.name] = facts

    def start_agent(self) -> None:
        if self.agent is None and not self.gone:
            self.incarnation += 1
            self.folders = dict.fromkeys(self.folders, False)
            self.agent = Agent(self._stage, self._site.checker, self)

    def stop_agent(self, down_s: float, *, quietly: bool = False) -> None:
        if self.agent:
            self._stage.tell(self.name, f"has no agent for {down_s:.1f} s")
            self.agent.die(quietly=quietly)
            self.agent = None
            self._stage.after(down_s, self.start_agent)

    def dismiss(self) -> None:
        """Only an engine's machine goes when it is sent away."""

    def crash(self, down_s: float) -> None:
        self.stop_agent(down_s, quietly=True)
        self.lose_processes()

    def lose_processes(self) -> None:
        for keeper in self.keepers.values():
            if keeper.alive and keeper.training:
                keeper.vanished = True
                keeper.training.break_up()

    def lose_identity(self) -> None:
        """The agent joins as a new one, whose incarnations count from the start."""
        self.agent_id, self.incarnation = f"{self.agent_id}+", 0

    def cut_off(self, seconds: float, *, from_peers: bool) -> None:
        until = self._stage.now + seconds
        self._no_server_until = max(self._no_server_until, until)
        if self.agent and self.agent.link:
            self.agent.link.sever(quietly=True)
        if from_peers:
            self._no_peers_until = max(self._no_peers_until, until)
            for keeper in self.keepers.values():
                if keeper.alive and keeper.training and len(keeper.training.members) > 1:
                    self._site.checker.may_blame(keeper.order.run, CauseKind.ERROR)
                    keeper.training.break_up()

    def dial_server(self, end: End) -> Link | None:
        if self._stage.now < self._no_server_until:
            return None
        return self._site.server.accept(self.name, end, self.only_for)

    def reaches(self, run: RunId, peer: wire.Offer) -> bool:
        other = self._site.machines[peer.addresses[0].ip]
        if self._stage.now < max(self._no_peers_until, other._no_peers_until):
            self._site.checker.may_blame(run, CauseKind.NETWORK)
            return False
        return other.agent is not None and run in other.agent.runs and other.agent.runs[run].answering

    def launch(self, keeper: Keeper, layout: Layout, restored: CheckpointId | None) -> None:
        site, order = self._site, keeper.order
        self._stage.tell(self.name, f"launches {label(order.run)}")
        beside = [other.order for other in self.keepers.values() if other.alive]
        site.checker.launched(order, layout, restored, beside)
        if order.run not in site.trainings:
            script = site.scripts[order.spec.command[0]]
            site.trainings[order.run] = Training(self._stage, site.checker, script, len(layout.seats))
        site.trainings[order.run].join(keeper, order.resume.step + 1 if order.resume else 0)
