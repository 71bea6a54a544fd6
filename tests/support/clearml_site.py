"""A site that uses ClearML, in a box: the stand-in server, real `clearml-agent` workers, and gangrun."""

import sysconfig
from contextlib import ExitStack
from pathlib import Path

import psutil

from support.box import Box, BoxCluster
from support.clearml_server import ClearmlServer
from support.cluster import GANG
from support.environments import python_with
from support.waiting import until

QUEUE = "gpus"
_PATIENCE_S = 480
"""A task may wait for another gang, and each worker starts several Pythons in turn."""


class ClearmlSite:
    def __init__(self, folder):
        self.folder, self.python, self.workers = folder, python_with("clearml"), {}

    def __enter__(self):
        with ExitStack() as cleanup:
            self.box = cleanup.enter_context(Box(self.folder / "box"))
            self.clearml = cleanup.enter_context(ClearmlServer(self.box))
            self._cleanup = cleanup.pop_all()
        self.queue = self.clearml.call("queues.create", name=QUEUE)["id"]
        layer = sysconfig.get_path("purelib", vars={"base": Path(self.python).parents[1]})
        self.env = {**self.clearml.env, "PYTHONPATH": layer, "HOME": str(self.folder)}
        return self

    def __exit__(self, *_):
        for name, worker in self.workers.items():
            print(f"--- {name}\n{worker.log[-1500:]}")
        self._cleanup.close()

    def cluster(self, name="cluster", **keywords):
        return ClearmlCluster(self.folder / name, self, **keywords)

    def add_workers(self, amount, **variables):
        """Each on a host of its own, from which no package index can be reached."""
        for number in range(len(self.workers) + 1, len(self.workers) + 1 + amount):
            name = f"worker{number}"
            (home := self.folder / name).mkdir()
            env = self.clearml.env | {
                "HOME": str(home),
                "TMPDIR": str(home),
                "PATH": f"{Path(self.python).parent}:{Path(GANG).parent}:/usr/bin:/bin",
                "SHELL": "/bin/bash",
                "OMP_NUM_THREADS": "1",
                "CLEARML_WORKER_ID": name,
                "CLEARML_AGENT_QUEUE_POLL_FREQ_SEC": "1",
                **variables,
            }
            argv = [
                self.python,
                "-m",
                "clearml_agent",
                "daemon",
                "--foreground",
                "--cpu-only",
                "--queue",
                QUEUE,
            ]
            self.workers[name] = self.box.host(name).start(name, *argv, env=env)
        until(
            lambda: len(self.clearml.api.workers) == len(self.workers),
            lambda: f"the workers:\n{[worker.log[-2000:] for worker in self.workers.values()]}",
        )

    def processes_of_tasks(self, task=None):
        """What workers have started for that task, or for any."""
        found = []
        for process in self.box.processes():
            try:
                variables = process.environ()
            except psutil.Error:
                continue
            of = variables.get("CLEARML_TASK_ID") or variables.get("GANG_RUN_DIR")
            if of and task in (None, of):
                found.append(process)
        return found

    def helpers(self):
        return [task for task in self.clearml.tasks(hidden=True) if "gang-helper" in task["system_tags"]]

    def wait_for_status(self, task, status):
        def describe():
            console = "\n".join(self.clearml.console(task)[-50:])
            return f"a task that is {self.clearml.task(task)['status']} to be {status}:\n{console}"

        until(lambda: self.clearml.task(task)["status"] == status, describe, _PATIENCE_S)

    def wait_for_line(self, task, text):
        until(
            lambda: any(text in line for line in self.clearml.console(task)),
            lambda: f"{text!r} in the console:\n" + "\n".join(self.clearml.console(task)[-50:]),
            _PATIENCE_S,
        )


class ClearmlCluster(BoxCluster):
    """Its server and nodes have ClearML's SDK and credentials."""

    def __init__(self, root, site, **keywords):
        super().__init__(root, site.box, **keywords)
        self.site = site

    def enter(self, host):
        return [*super().enter(host), "env", *(f"{name}={value}" for name, value in self.site.env.items())]

    def notes(self, job, text):
        lines = self.get(f"/v1/jobs/{job}/logs")["lines"]
        return [line["text"] for line in lines if line["rank"] is None and text in line["text"]]

    def wait_for_note(self, job, text):
        return until(lambda: self.notes(job, text), lambda: f"a note with {text!r}:\n{self.describe(job)}")[0]

    def task_of(self, job):
        """As the job's log names it."""
        return self.wait_for_note(job, "ClearML task:").split("/")[-3]
