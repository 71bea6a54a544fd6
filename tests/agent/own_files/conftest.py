import shutil
import textwrap

import pytest
from server.db.conftest import _s3, s3
from support.files import matching, read_each
from support.waiting import until

__all__ = ["_s3", "s3"]

_PRELUDE = """
import os, pathlib, signal, sys, time
from pathlib import Path
ATTEMPT, RANK = int(os.environ["GANG_ATTEMPT"]), int(os.environ["RANK"])
MEETING = Path({meeting!r})

def files():
    paths = (path for path in Path().rglob("*") if path.is_file() and path.name != "script.py")
    return dict(sorted((ascii(str(path))[1:-1], path.read_text()[:20]) for path in paths))

def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)

def tell(name):
    (MEETING / name).touch()

def wait_for(name):
    while not (MEETING / name).exists():
        time.sleep(0.02)

def meet():
    tell(f"{{ATTEMPT}}-{{RANK}}")
    for rank in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"{{ATTEMPT}}-{{rank}}")

def die():
    os.kill(os.getpid(), signal.SIGKILL)

print("began", repr((files(), sys.argv[1:])), flush=True)
"""


class Script:
    """A job whose ranks first print the files and arguments that they begin with."""

    def __init__(self, cluster, meeting, body, options):
        self.cluster, self.meeting = cluster, meeting
        meeting.mkdir()
        cluster.write("script.py", _PRELUDE.format(meeting=str(meeting)) + textwrap.dedent(body))
        self.id = cluster.submit(*options, "script.py")

    def began(self, attempt):
        """Each rank's files and arguments."""
        view = self.cluster.wait_for_job(self.id, lambda view: len(view["attempts"]) >= attempt)
        ranks = range(view["attempts"][attempt - 1]["world_size"])
        lines = [self.cluster.wait_for_lines(self.id, "^began (.*)", attempt=attempt, rank=n) for n in ranks]
        return [eval(found[0][1]) for found in lines]

    def files(self, attempt):
        return [files for files, _ in self.began(attempt)]

    def tell(self, name):
        (self.meeting / name).touch()

    def wait_for(self, name):
        until((self.meeting / name).exists, lambda: self.cluster.describe(self.id))

    def wait_until_stored(self, content, store=None):
        """Until the job's store has a file with this content, and the server has been told of it."""
        store = store or self.cluster.server.data

        def stored():
            paths = matching(store, f"**/job-{self.id}-*/state/**/*")
            return any(found == content.encode() for _, found in read_each(paths))

        until(stored, lambda: self.cluster.describe(self.id))
        self.cluster.wait_for_job(self.id, lambda view: view["state_saved_at"], "a save")

    def node(self, node_rank):
        return self.cluster.nodes[self.cluster.job(self.id)["attempts"][-1]["nodes"][node_rank]]

    def lose_node(self, node_rank):
        """With its disk."""
        (node := self.node(node_rank)).crash()
        shutil.rmtree(node.data, ignore_errors=True)
        until(lambda: self.cluster.node_view(node.name)["state"] in ("silent", "lost"), "the node to go")
        self.cluster.gang("nodes", "rm", node.name)

    def end(self, state="succeeded"):
        return self.cluster.wait_for_end(self.id, state)

    def warnings(self):
        return "\n".join(self.cluster.job(self.id)["warnings"])

    def pulled(self, *options):
        report = self.cluster.json("pull", self.id, *options)
        folder = self.cluster.project / report["folder"]
        files = {name: (folder / name).read_text()[:20] for name in report["files"]}
        shutil.rmtree(folder, ignore_errors=True)
        return files


@pytest.fixture
def script(tmp_path_factory):
    return lambda cluster, body, *options: Script(
        cluster, tmp_path_factory.mktemp("job") / "meet", body, options
    )
