"""Jobs whose restarts may be warm."""

import json
import os
import signal
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from support.cluster import job_processes
from support.files import matching
from support.waiting import until

FACTS = Path(__file__).with_name("facts.py")
# Where torch is not the point: it loads at once, and does what ON_IMPORT says as it does.
_STAND_IN = """
import os, types
LOADED_BY, SETTING = os.getpid(), os.environ.get("TORCH_SETTING")
default_generator = types.SimpleNamespace(seed=lambda: None)
exec(os.environ.get("ON_IMPORT", ""))
"""
_ALIKE = (
    *("argv", "main", "paths", "stack", "collector", "signals"),
    *("streams", "descriptors", "priority", "account"),
)
_PER_ATTEMPT = {
    *("GANG_ATTEMPT", "GANG_RUN_DIR", "GANG_PEERS", "MASTER_PORT", "PET_MASTER_PORT"),
    *("TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RESTART_COUNT", "GANG_MASTER_PORT"),
}
SCRIPT = """
import os, facts
{before}
seen = facts.of_the_process()
import torch
{after}
facts.tell(**seen, warm=torch.LOADED_BY != os.getpid(), setting=torch.SETTING, more=locals().get("more"))
facts.train()
"""


def script(before="", after=""):
    return SCRIPT.format(before=textwrap.dedent(before), after=textwrap.dedent(after))


def stand_in_for_torch(folder):
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text(_STAND_IN)
    return folder


def freeze(process):
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED, "it to freeze")


def orders_folder(cluster):
    (folder := cluster.root / "orders").mkdir(exist_ok=True)
    return folder


class WarmJob:
    def __init__(self, cluster, job):
        self.cluster, self.id = cluster, job

    @classmethod
    def submit(cls, cluster, *words, library=None, env=None):
        cluster.copy(FACTS)
        variables = [f"ORDERS={orders_folder(cluster)}", *([f"PYTHONPATH={library}"] if library else [])]
        options = [word for variable in variables for word in ("--env", variable)]
        return cls(cluster, cluster.submit("--cpus", 0.1, "--retries", 9, *options, *words, env=env))

    def facts(self, attempt, rank=0):
        found = self.cluster.wait_for_lines(self.id, "^facts (.*)", attempt=attempt, rank=rank)
        return json.loads(found[-1][1])

    def forecasts(self):
        lines = self.cluster.get(f"/v1/jobs/{self.id}/logs")["lines"]
        return [line["text"] for line in lines if line["text"].startswith("Restarts will be")]

    def forecast(self, amount=1):
        """What the log says of the next restart, once it has spoken that often."""
        self.cluster.wait_for_job(self.id, lambda _: len(self.forecasts()) >= amount, "a word on restarts")
        return self.forecasts()[-1]

    def restart(self, attempt=1):
        """Kills rank 0 of that attempt. Returns its facts in the next."""
        os.kill(self.facts(attempt)["pid"], signal.SIGKILL)
        return self.facts(attempt + 1)

    def order(self, attempt, code):
        path = orders_folder(self.cluster) / f"{self.id}-{attempt}-{self.facts(attempt)['pid']}"
        path.with_suffix(".new").write_text(textwrap.dedent(code))
        path.with_suffix(".new").rename(path)

    def attempt(self, number, having):
        """Once the named field is set."""

        def has_it(view):
            return len(view["attempts"]) >= number and view["attempts"][number - 1][having]

        return self.cluster.wait_for_job(self.id, has_it, having)["attempts"][number - 1]

    def processes(self):
        found = []
        for process in job_processes(self.cluster.root):
            with suppress(psutil.Error):
                if process.environ().get("GANG_JOB_ID") == self.id:
                    found.append(process)
        return found

    def forks(self, attempt, amount=2):
        """Waits for the supervisor and the ranks that are forked ahead for that attempt."""
        return until(lambda: len(found := self.in_folder_of(attempt)) == amount and found, "the next forks")

    def waiting(self, attempt):
        """That attempt's supervisor and its one fork, once the supervisor has started."""
        until(lambda: matching(self.cluster.root, f"*/jobs/{self.id}-*/attempt_{attempt}/spool"), "a spool")
        first, second = self.forks(attempt)
        return (first, second) if second.ppid() == first.pid else (second, first)

    def in_folder_of(self, attempt):
        folders = matching(self.cluster.root, f"*/jobs/{self.id}-*/attempt_{attempt}")
        return [process for folder in folders for process in job_processes(folder)]

    def parents(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("gang warm parent"):
                    found.append(process)
        return found


def assert_alike(cold, warm, own_session=True):
    """But for what differs from one attempt to the next. Behind a shell, only a warm rank leads a session."""
    if not own_session:
        cold = {**cold, "signals": [*cold["signals"][:-1], True]}
    for name in ("environ", "environ in /proc"):
        assert warm[name].keys() == cold[name].keys()
        differing = {key for key in cold[name] if cold[name][key] != warm[name][key]}
        assert differing == _PER_ATTEMPT & cold[name].keys()
    for name in _ALIKE:
        assert warm[name] == cold[name], name
    assert not warm["torch in sight"]
