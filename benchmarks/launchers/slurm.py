"""Slurm with a controller on the head and a slurmd on each node. Needs Debian's slurm-wlm and munge."""

import shlex
import sys
import time

from benchmarks.launchers.base import GANG_SIZE, HEAD, SET_UP_S, SLOTS, Launcher
from benchmarks.marks import wait


class Slurm(Launcher):
    status_command = ("squeue",)
    settings = ()
    credential_settings = ""

    def set_up(self):
        folder = self.folder
        folder.chmod(0o755)
        (folder / "state").mkdir()
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        lines = [
            "ClusterName=benchmark",
            f"SlurmctldHost={HEAD}",
            "SlurmUser=root",
            f"AuthInfo=socket={folder}/munge.socket{self.credential_settings}",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/none",
            "MpiDefault=none",
            "MailProg=/bin/true",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_Core",
            "SlurmdParameters=config_overrides",
            "ReturnToService=2",
            f"StateSaveLocation={folder}/state",
            f"SlurmdSpoolDir={folder}/spool-%n",
            f"SlurmctldPidFile={folder}/controller.pid",
            f"SlurmdPidFile={folder}/%n.pid",
            f"SlurmctldLogFile={folder}/controller.log",
            f"SlurmdLogFile={folder}/%n.log",
            f"NodeName={','.join(self.nodes)} CPUs={SLOTS}",
            "PartitionName=all Nodes=ALL Default=YES",
            *self.settings,
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        self.env["SLURM_CONF"] = str(folder / "slurm.conf")
        self.call("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.spawn(HEAD, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait((folder / "munge.socket").exists, SET_UP_S)
        self.spawn(HEAD, "slurmctld", "-D")
        wait(lambda: "UP" in self.call("scontrol", "ping", check=False), SET_UP_S)
        for node in self.nodes:
            self.spawn(node, "slurmd", "-D")
        self._wait_until_idle()

    def _wait_until_idle(self):
        def states():
            return self.call("sinfo", "--noheader", "--Node", "--format=%t", check=False).split()

        wait(lambda: states() == ["idle"] * len(self.nodes), SET_UP_S)

    def start(self, command, whole=False):
        if command[0].endswith(".py"):
            # Slurm requeues a job that loses a node only if the job has not ended by then.
            step = shlex.join(["srun", sys.executable, *map(str, command)])
            script = (
                f"MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=29500 {step} || scontrol requeue $SLURM_JOB_ID"
            )
        else:
            script = shlex.join(["srun", *command])
        size = [f"--nodes={GANG_SIZE}", "--ntasks-per-node=1", *(["--exclusive"] if whole else [])]
        self.call("sbatch", *size, "--wrap", script)

    def connect(self):
        """From Python, Slurm is driven through its commands."""

    def order(self, command, nodes, amount=1):
        began = time.time()
        for _ in range(amount):
            if nodes > 1:
                self.call("srun", f"--nodes={nodes}", "--ntasks-per-node=1", *command)
            else:
                self.call("sbatch", "--wrap", f"exec {shlex.join(command)}")
        return began

    def stop(self):
        self.call("scancel", "--partition=all")
        self.settle()

    def settle(self):
        wait(lambda: not self.call("squeue", "--noheader"), SET_UP_S)

    def revive(self, node):
        self.spawn(node, "slurmd", "-D")
        self._wait_until_idle()


class TunedSlurm(Slurm):
    settings = (
        "SlurmdTimeout=10",
        "MessageTimeout=3",
        "KillWait=2",
        "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
    )
    credential_settings = ",cred_expire=5"
