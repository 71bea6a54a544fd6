"""An engine from another package. It starts agents on this machine, and files steer and record it."""

import json
import os
import subprocess
import time
from pathlib import Path

from msgspec import Struct

from gangrun.engines import INDEX_VARIABLE, DeniedError, Engine, NodeReport, NodeState, ThrottledError

_TROUBLES = {
    "no client": ModuleNotFoundError("No module named 'bare_sdk'"),
    "denied": DeniedError("The key has expired."),
    "throttled": ThrottledError("Slow down.", retry_after_s=2),
}


class BareSettings(Struct, frozen=True):
    folder: str
    start: bool = False


class Bare(Engine[BareSettings]):
    Settings = BareSettings
    extra = "bare"
    poll_size = 2

    def describe(self, request):
        return " ".join(request.command)

    def ask(self, request):
        self._call("ask", [request.key], again=request.again)
        for index in range(request.nodes if self.settings.start else 0):
            env = {**os.environ, **request.env, **request.secrets, INDEX_VARIABLE: str(index)}
            with Path(self.settings.folder, f"{request.key}-{index}.log").open("w") as log:
                subprocess.Popen(request.command, env=env, stdout=log, stderr=log, start_new_session=True)
        return f"id-{request.job}"

    def poll(self, tickets):
        self._call("poll", [ticket.key for ticket in tickets])
        if self.settings.start and Path(self.settings.folder, "forgotten").exists():
            return {}
        return {ticket.key: [NodeReport(NodeState.WAITING, "all busy")] * ticket.nodes for ticket in tickets}

    def give_back(self, ticket, *, failed):
        self._call("give_back", [ticket.key])

    def _call(self, name, keys, **more):
        folder = Path(self.settings.folder)
        trouble = next((trouble for trouble in _TROUBLES if (folder / trouble).exists()), None)
        call = {"name": name, "keys": keys, "at": time.time(), "trouble": trouble, **more}
        with (folder / "calls").open("a") as calls:
            calls.write(json.dumps(call) + "\n")
        if trouble:
            raise _TROUBLES[trouble]
