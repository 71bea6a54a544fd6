"""A real Slurm in a box: the controller on the box itself, and each node on a host of its own."""

import os
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.cluster import send
from support.waiting import need, until

QUICK = (
    "SlurmdTimeout=30",
    "KillWait=30",
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
)
_MUNGE_FILES = ("key-file", "socket", "pid-file", "seed-file")


class Slurm:
    """Nodes sl1, sl2 and so on, each with two CPUs and two make-believe GPUs. It ends with its box.

    Partition `low` is the default, and `high` preempts it. Commands in the box need no `SLURM_CONF`.
    """

    def __init__(self, box, nodes=4, settings=QUICK):
        """`settings` are more lines for slurm.conf."""
        need(all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))), "slurm-wlm and munge")
        self.box, self.nodes = box, [f"sl{number}" for number in range(1, nodes + 1)]
        self._folder = box.folder / "slurm"
        self._folder.mkdir()
        self._configure(settings)
        box.run("mount", "--bind", self._folder, "/etc/slurm")
        box.run("install", "-d", "/run/munge", "/var/lib/munge", "/var/lib/slurm")
        box.run("mungekey", "--create", "--keyfile=/var/lib/munge/key")
        box.start("munged", "munged", "--foreground", "--force", "--key-file=/var/lib/munge/key")
        until(box.path("/run/munge/munge.socket.2").exists, "munged")
        hosts = [box.host(name) for name in self.nodes]
        self.controller = box.start("slurmctld", "slurmctld", "-D")
        until(lambda: "UP" in self.run("scontrol", "ping", check=False), lambda: self.controller.log)
        self.daemons = {host.name: host.start(f"slurmd-{host.name}", "slurmd", "-D") for host in hosts}
        self.wait_until_idle()

    def _configure(self, settings):
        version = "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1"
        lines = [
            *("ClusterName=test", "SlurmctldHost=box", "SlurmUser=root", "MailProg=/bin/true"),
            *("ProctrackType=proctrack/linuxproc", "TaskPlugin=task/none", "MpiDefault=none"),
            *("SelectType=select/cons_tres", "SelectTypeParameters=CR_Core", "GresTypes=gpu"),
            *("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"),
            *("SlurmdParameters=config_overrides", "ReturnToService=2", "MinJobAge=3600"),
            *("StateSaveLocation=/var/lib/slurm", "SlurmdSpoolDir=/var/lib/slurm/%n"),
            *("SlurmctldPidFile=/run/slurmctld.pid", "SlurmdPidFile=/run/slurmd-%n.pid"),
            f"NodeName={','.join(self.nodes)} CPUs=2 RealMemory=2000 Gres=gpu:2",
            "PartitionName=low Nodes=ALL Default=YES PriorityTier=1",
            "PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF",
            *settings,
        ]
        (self._folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (self._folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/{version}\n")
        (self._folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")

    @contextmanager
    def warning_before_preemption(self):
        path = self._folder / "slurm.conf"
        usual = path.read_text()
        graceful = usual.replace("PartitionName=low", "PartitionName=low GraceTime=120")
        path.write_text(f"{graceful}SlurmctldParameters=preempt_send_user_signal\n")
        self.run("scontrol", "reconfigure")
        try:
            yield
        finally:
            path.write_text(usual)
            self.run("scontrol", "reconfigure")

    def conf_with_another_key(self):
        """A slurm.conf whose commands are signed by a munge that the controller does not trust."""
        folder = "/run/stranger"
        self.box.run("install", "-d", folder)
        self.box.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = [f"--{name}={folder}/{name.removesuffix('-file')}" for name in _MUNGE_FILES]
        self.box.start("stranger", "munged", "--foreground", "--force", *files)
        until(self.box.path(f"{folder}/socket").exists, "the other munged")
        path = self._folder / "stranger.conf"
        path.write_text(f"{(self._folder / 'slurm.conf').read_text()}AuthInfo=socket={folder}/socket\n")
        return str(path)

    def run(self, *words, **keywords):
        return self.box.run(*words, **keywords).stdout

    def wait_until_idle(self):
        def states():
            return self.run("sinfo", "--noheader", "--Node", "--partition=low", "--format=%t", check=False)

        until(lambda: states().split() == ["idle"] * len(self.nodes), lambda: f"idle nodes: {states()}")

    def jobs(self, fields="%j", states=None):
        """A line for each that waits or runs, or with `states="all"`, for each there has been."""
        chosen = [f"--states={states}"] if states else []
        return self.run("squeue", "--noheader", f"--format={fields}", "--sort=i", *chosen).splitlines()

    def processes_on(self, node):
        network, found = self.box.path(f"/run/netns/{node}").stat().st_ino, []
        for process in self.box.processes():
            with suppress(OSError, psutil.Error):
                if os.stat(f"/proc/{process.pid}/ns/net").st_ino == network:
                    found.append(process)
        return found

    def crash(self, node):
        """As if the machine had lost power, and Slurm had noticed."""
        send(processes := self.processes_on(node), signal.SIGSTOP)
        send(processes, signal.SIGKILL)
        self.daemons[node].kill()
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=crashed")

    def revive(self, node):
        self.daemons[node].start()
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)
