"""gangrun with its defaults, over TLS."""

import io
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from itertools import count

import psutil
from support import images
from support.box import Box, BoxCluster
from support.cluster import GANG, job_processes
from support.hosts import HostsCluster
from support.warm import WarmJob

from benchmarks.history import add_finished_jobs
from benchmarks.launchers.base import GANG_SIZE, SET_UP_S, SLOTS, WORKLOADS, Launcher
from benchmarks.marks import wait

_runs = count()


class Gangrun(Launcher):
    status_command = (GANG, "ps")
    in_memory_script = "steps_train.py"

    def make_lan(self, stack):
        self.cluster = HostsCluster(self.folder).__enter__()
        stack.callback(self._close)
        return self.cluster.lan

    def _close(self):
        with redirect_stdout(io.StringIO()):  # it prints the daemons' logs
            self.cluster.__exit__()

    def set_up(self):
        self.env |= self.cluster.env
        self.cluster.add_nodes(len(self.nodes), "--cpus", str(SLOTS))

    def start(self, command, fewest=None, whole=False, size=GANG_SIZE, python=None, before=(), cold=True):
        """`before` goes before the script. A `cold` job has a variable of its own, and so is no rerun."""
        options = ["-N", f"{fewest}:{size}" if fewest else size, *(["--cpus", SLOTS] if whole else [])]
        options += [*self._python_options(python), "--env", f"RUN={next(_runs) if cold else 'again'}"]
        self._job = self.call(GANG, "run", "-d", *options, "--", *before, *command).strip()
        self._size = size

    def _python_options(self, python):
        return ["--python", python] if python else []

    def wait_until_steady(self, zygotes=None):
        """Waits until the zygotes have loaded, and so use no CPU. By default there is one for each node."""

        def used():
            found = {}
            for process in self._zygotes(spares=zygotes is not None):
                with suppress(psutil.Error):
                    waits_for_a_cpu = process.status() == psutil.STATUS_RUNNING
                    found[process.pid] = time.time() if waits_for_a_cpu else sum(process.cpu_times()[:2])
            return found

        def steady():
            before = used()
            time.sleep(1)
            return len(before) >= (zygotes or self._size) and used() == before

        wait(steady, SET_UP_S)

    def _zygotes(self, spares):
        if not spares:
            return WarmJob(self.cluster, self._job).parents()
        found = []  # Nothing in a spare's zygote names the job.
        for process in (process for node in self.nodes for process in self.processes_on(node)):
            with suppress(psutil.Error):
                variables = process.environ()
                is_fork = variables.get("GANG_RUN_DIR") and "GANG_JOB_ID" not in variables
                found += [process] * (
                    " ".join(process.cmdline()).startswith("gang warm parent") and not is_fork
                )
        return found

    def stop(self):
        self.cluster.cancel_everything()
        for attempt in self.cluster.job(self._job)["attempts"]:
            if why := attempt.get("why_cold"):
                print(f"  (attempt {attempt['number']} started cold: {why})", file=sys.stderr)

    def settle(self):
        wait(lambda: not self.cluster.get("/v1/jobs", state=["queued", "running"]), SET_UP_S)

    def revive(self, node):
        self.cluster.nodes[node].process.wait()
        self.cluster.nodes[node].start()
        self.cluster.wait_for_node(node)

    def connect(self):
        super().connect(sys.executable, WORKLOADS / "gangrun_client.py")

    def daemons(self, host):
        """Without the process through which this benchmark asks the server."""
        return [process for process in self.processes_on(host) if self.cluster.token not in process.cmdline()]

    def store_finished_jobs(self, amount):
        self.start(["true"])
        self.settle()
        self.cluster.server.kill()
        add_finished_jobs(self.cluster.server.data, amount)
        self.cluster.start_server()
        for node in self.nodes:
            self.cluster.wait_for_node(node)


class GangrunInContainers(Gangrun):
    """Two nodes on one host with Podman. The image mounts this machine's Python."""

    def __enter__(self):
        with ExitStack() as stack:
            self._box = stack.enter_context(Box(self.folder / "box"))
            images.import_usual(self._box)
            self.cluster = BoxCluster(self.folder / "cluster", self._box).__enter__()
            stack.callback(self._close)
            self.cluster.add_nodes(2, "--cpus", str(SLOTS))
            self.project = self.cluster.project
            self._stack = stack.pop_all()
        return self

    def call(self, _, *words):
        return self.cluster.gang(*words).stdout

    def _python_options(self, python):
        mounts = [*(f"{folder}:ro" for folder in images.python_folders()), self.folder]
        return ["--image", images.WITH_PYTHON, *(word for mount in mounts for word in ("--mount", mount))]

    def processes_on(self, name):
        """The nodes share a host name. Only the second node's rank is ever looked for."""
        found = []
        for process in job_processes(self.cluster.root):
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("RANK") == "1")
        return found
