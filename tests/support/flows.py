"""Running Metaflow flows against a test's cluster."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gangrun
from support.waiting import PATIENCE_S, need

_READ_RUN = """
import json, sys
from metaflow import Flow
run = Flow(sys.argv[1]).latest_run
tasks = sorted(run["train"].tasks(), key=lambda task: task.id)
facts = [{"ok": t.successful, "stdout": t.stdout, "stderr": t.stderr, **t.metadata_dict} for t in tasks]
print(json.dumps({"tasks": facts, "outcome": run.data.outcome if run.successful else None}))
"""


class Flows:
    def __init__(self, cluster, **variables):
        need(find_spec("metaflow"), "Metaflow")
        self._cluster = cluster
        self.env = {
            **{name: value for name, value in cluster.env.items() if not name.startswith("METAFLOW_")},
            "METAFLOW_HOME": str(cluster.root / "no-settings"),
            "TMPDIR": str(cluster.root),  # A killed flow cannot tidy up.
            "METAFLOW_USER": "tester",
            "METAFLOW_DATASTORE_SYSROOT_LOCAL": str(cluster.project),
            # In case another checkout of gangrun is on the path too.
            "METAFLOW_EXTENSIONS_SEARCH_DIRS": str(Path(gangrun.__file__).parents[1]),
            **variables,
        }

    def start(self, *words):
        cluster = self._cluster
        return subprocess.Popen(
            [*cluster.enter("server"), "env", "-C", str(cluster.project), sys.executable, *words],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process, ok=True):
        """What it printed."""
        try:
            output = process.communicate(timeout=3 * PATIENCE_S)[0]
        finally:
            process.kill()
        assert (process.returncode == 0) == ok, output
        return output

    def run(self, *words, ok=True):
        return self.finish(self.start(*words), ok)

    def latest(self, flow):
        """By Metaflow's own client: the tasks of step `train`, and the run's artifact `outcome`."""
        return json.loads(self.run("-c", _READ_RUN, flow).splitlines()[-1])
