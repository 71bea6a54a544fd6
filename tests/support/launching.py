"""`gang launch` on loopback, with the variables that a platform would give each node."""

import shutil
import socket
import textwrap
from pathlib import Path

from support.cluster import GANG, Daemon, clean_environment, job_processes, kill_job_processes
from support.waiting import PATIENCE_S, until


def batch_variables(index, size, main=0):
    variables = {
        "AWS_BATCH_JOB_ID": f"f00d#{index}",
        "AWS_BATCH_JOB_NUM_NODES": str(size),
        "AWS_BATCH_JOB_NODE_INDEX": str(index),
        "AWS_BATCH_JOB_MAIN_NODE_INDEX": str(main),
    }
    return variables | (
        {} if index == main else {"AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "127.0.0.1"}
    )


class Launched(Daemon):
    def ended(self):
        """Its exit status."""
        until(lambda: self.process.poll() is not None, lambda: f"an exit:\n{self.log}", 2 * PATIENCE_S)
        assert "Traceback" not in self.log or "[rank" in self.log, self.log
        return self.process.returncode

    def wait_for(self, text, amount=1):
        def printed():
            running = self.process.poll() is None
            assert running or self.log.count(text) >= amount, self.log
            return self.log.count(text) >= amount

        until(printed, lambda: f"{amount} of {text!r}:\n{self.log}")


class Launches:
    def __init__(self, root):
        self.root, self.project, self.temporary = root, root / "project", root / "tmp"
        self.project.mkdir()
        self.temporary.mkdir()
        for script in ("lockstep.py", "counting.py"):
            shutil.copy(Path(__file__).with_name(script), self.project)
        self._started = []
        # Bound and not listening: the main node can have it, and nobody who asks for any port.
        self._holder = socket.socket()
        self._holder.bind(("127.0.0.1", 0))
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port = self._holder.getsockname()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self._started:
            node.kill()
            print(f"--- {node.log_path.name}\n{node.log[-4000:]}")
        kill_job_processes(self.root)
        self._holder.close()

    def write(self, name, text):
        (self.project / name).write_text(textwrap.dedent(text))
        return name

    def start(self, variables, *words, cwd=None):
        shared = {"GANG_TOKEN": "open sesame", "GANG_PORT": str(self.port), "TMPDIR": str(self.temporary)}
        argv = ["env", "-C", str(cwd or self.project), GANG, "launch", "--interface", "lo", *map(str, words)]
        node = Launched(argv, clean_environment(**shared | variables), self.root / f"n{len(self._started)}")
        node.start()
        self._started.append(node)
        return node

    def start_all(self, size, *words):
        return [self.start(batch_variables(index, size), *words) for index in range(size)]

    def job_processes(self):
        return job_processes(self.root)
