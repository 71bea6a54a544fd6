"""The Slurm engine, against a real Slurm of four nodes."""

import pytest
from support.box import Box, BoxCluster
from support.conformance import Conformance, Eviction, Rig
from support.slurm import Slurm

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("slurm")]


class SlurmRig(Rig):
    pending_reason = "PartitionDown"

    def __init__(self, cluster, slurm):
        self.slurm, self.logs, self.scratch = slurm, cluster.root / "slurm-logs", cluster.root / "scratch"
        self._crashed = []
        super().__init__(
            cluster,
            kind="slurm",
            partition="low",
            logs=str(self.logs),
            agent_options=["--data", str(self.scratch)],
            prologue="export OMP_NUM_THREADS=1",
        )

    def host_of(self, name):
        return self.cluster.node_view(name)["hostname"]

    def id_of(self, name):
        return dict(line.split() for line in self.slurm.jobs("%j %i"))[name.rpartition("-")[0]]

    def kill_node(self, name):
        self._crashed.append(host := self.host_of(name))
        self.slurm.crash(host)

    def evict(self, name):
        self.slurm.run(
            "sbatch",
            "-p",
            "high",
            "-w",
            self.host_of(name),
            "--exclusive",
            "-o",
            "/dev/null",
            "--wrap",
            "true",
        )

    def hold(self):
        self.slurm.run("scontrol", "update", "PartitionName=low", "State=DOWN")

    def unhold(self):
        self.slurm.run("scontrol", "update", "PartitionName=low", "State=UP")

    def requests(self):
        return self.slurm.jobs(states="all")

    def leftovers(self):
        while self._crashed:
            self.slurm.revive(self._crashed.pop())
        return self.slurm.jobs("%j %T")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    root = tmp_path_factory.mktemp("slurm")
    with Box(root / "box") as box, BoxCluster(root / "cluster", box, listen_host=box.address) as cluster:
        yield SlurmRig(cluster, Slurm(box))


class TestSlurm(Conformance, Eviction):
    pass
