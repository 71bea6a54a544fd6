"""Drives `saver.py`."""

from pathlib import Path
from tempfile import mkdtemp

from support.files import matching


class Saver:
    def __init__(self, cluster, kib, *words, options=()):
        self.cluster, self.orders = cluster, Path(mkdtemp(dir=cluster.root))
        cluster.copy(Path(__file__).with_name("saver.py"))
        self.job = cluster.submit(*options, "saver.py", self.orders, kib, *words)

    def wait(self, condition, what):
        return self.cluster.wait_for_job(self.job, condition, what)

    def save(self, step, where="checkpoints", copied=False):
        """Returns the job once that list has the step."""
        (self.orders / f"save-{step}").touch()

        def has_it(view):
            return any(saved["step"] == step and saved["copied"] >= copied for saved in view[where])

        return self.wait(has_it, f"step {step} in {where}")

    def started(self, attempt):
        """What each rank of that attempt found, by rank."""
        view = self.wait(lambda view: len(view["attempts"]) >= attempt, f"attempt {attempt}")
        ranks = view["attempts"][attempt - 1]["world_size"]
        self.cluster.wait_for_lines(self.job, "^from", ranks, attempt=attempt)
        lines = [
            line for line in self.cluster.lines(self.job, attempt=attempt) if line["text"].startswith("from")
        ]
        return [line["text"] for line in sorted(lines, key=lambda line: line["rank"])]

    def kill_rank(self, attempt):
        (self.orders / f"die-{attempt}").touch()

    def finish(self, expected="succeeded"):
        (self.orders / "finish").touch()
        return self.cluster.wait_for_end(self.job, expected)

    @property
    def notes(self):
        return self.cluster.gang("logs", self.job).stderr

    def cached(self, node):
        """The files in the job's cache on that node."""
        found = matching(self.cluster.nodes[node].data, f"jobs/{self.job}-*/cache/*")
        return [path for path in found if len(path.name) == 64]
