"""Ray, from an environment of its own. Its hosts have no route out, and its usage statistics are off."""

import json
import secrets
from pathlib import Path

from support.environments import python_with

from benchmarks.launchers.base import GANG_SIZE, HEAD, SLOTS, WORKLOADS, Launcher

_CLIENT = WORKLOADS / "ray_client.py"
_STORE_BYTES = 200 << 20
"""By default each node would claim a third of the one machine's memory."""


class Ray(Launcher):
    head_options = ()
    _submitting = None

    def set_up(self):
        self._python = python_with("ray")
        self._ray = Path(self._python).with_name("ray")
        self.status_command = (self._ray, "status")
        head = self.lan.host(HEAD).address
        self.env |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": f"{head}:6379",
            "RAY_TMPDIR": str(self.folder),
            "HOME": str(self.folder),
        }
        self._join(HEAD, "--head", "--num-cpus=0", "--disable-usage-stats", *self.head_options)
        for node in self.nodes:
            self._join(node, f"--address={head}:6379", f"--num-cpus={SLOTS}")

    def _join(self, host, *options):
        own = [f"--node-ip-address={self.lan.host(host).address}", f"--object-store-memory={_STORE_BYTES}"]
        if self.spawn(host, self._ray, "start", *own, *options).wait():
            raise RuntimeError(f"Ray did not start on {host}:\n{self.log_path.read_text()[-3000:]}")

    def start(self, command):
        order = json.dumps([command, GANG_SIZE, 1])
        self._submitting = self.spawn(HEAD, *self.submitter(), self._python, _CLIENT, order)

    def submitter(self):
        return [self._ray, "job", "submit", "--address=http://127.0.0.1:8265", "--"]

    def settle(self):
        if self._submitting:
            self._submitting.wait()

    def connect(self):
        super().connect(self._python, _CLIENT)


class TunedRay(Ray):
    """With no dashboard, and so no job server: the shell runs the driver itself."""

    head_options = ("--include-dashboard=false",)

    def submitter(self):
        return []
