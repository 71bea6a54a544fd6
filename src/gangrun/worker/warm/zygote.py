"""The zygote's main loop. It exchanges JSON packets with its agent, and exits when the agent disconnects.

A rank must descend from its supervisor. So for each run the zygote forks a process that forks the ranks, or a
`stub_server`, and then becomes the supervisor.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, Callable, NoReturn

from . import env_tracking, rank, recorder, stub_server
from .fork_safety import NotForkSafeError
from .preload import Loader
from .preloaded import Preloaded
from .proc_title import TITLE, ProcTitle
from .throttle import Throttle

_FORKS, _STUB_SERVER = "GANG_WARM_FORKS", "GANG_WARM_STUBS"
"""The variables that tell the supervisor of its children. See `supervisor.preforked`."""
_PR_SET_CHILD_SUBREAPER = 36


def serve(after_import: Callable[[str], None]) -> rank.Start:
    """Returns only in a warm process, whose program then runs."""
    zygote = _Zygote()
    start, folder = zygote.serve()
    rank.become(start, folder, zygote.preloaded, after_import)
    return start


class _Zygote:
    def __init__(self) -> None:
        self._agent = _connect(os.environ[env_tracking.PARENT])
        self._agent.set_inheritable(False)
        _print_to(os.open(os.devnull, os.O_WRONLY))
        started, now = (
            {name: value for name, value in variables.items() if not env_tracking.is_own(name)}
            for variables in (recorder.variables_of("self"), os.environ)
        )
        self._title = ProcTitle()
        self._title.show(TITLE, now)
        self._title.die_first()
        self._home = "/"
        self._on_child: Any = signal.SIG_DFL
        self._throttle = Throttle(self._agent, self._label)
        self._loader = Loader(started, self._throttle.pause)

    def serve(self) -> tuple[rank.Start, str]:
        while True:
            with suppress(OSError):
                os.chdir(self._home)
            packet, descriptors = rank.receive(self._agent, 2)
            if not packet:
                os._exit(0)
            request = json.loads(packet)
            if request["do"] == "label":
                self._label(request["labels"])
            elif request["do"] == "load":
                with open(descriptors.pop(), "rb") as file:
                    orders = json.load(file)
                self._load({**orders.pop("recipe"), **orders})
            elif request["do"] == "serve":  # In a container, the supervisor is running already.
                folder = os.path.join(request["cwd"], "warm")
                signal.signal(signal.SIGCHLD, self._on_child)
                self._title.die_in_turn()
                self._title.label({"GANG_RUN_DIR": request["cwd"]})
                server = stub_server.StubServer(folder, stub_server.listen(folder), self._agent)
                self._send(checked=True)
                return server.serve(self._obstacle), folder
            elif request["do"] == "fork":
                folder = os.path.join(request["cwd"], "warm")
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, self._on_child)
                    self._title.die_in_turn()
                    return self._start_run(request, folder, *descriptors), folder
                self._check_files()  # The supervisor is starting meanwhile.
            elif request["do"] == "check":
                self._check_files()
            for descriptor in descriptors:
                os.close(descriptor)

    def _check_files(self) -> None:
        if changed := self.preloaded.changed_file():
            self._send(unfit=changed, stale=True)
            os._exit(0)
        self._send(checked=True)

    def _label(self, labels: dict[str, str]) -> None:
        """An idle zygote has no labels, and keeps no job's folder in use."""
        self._title.label(labels)
        self._home = labels.get("GANG_RUN_DIR", "/")

    def _load(self, recipe: dict[str, Any]) -> None:
        self._send(loading=True)
        self._throttle.begin()
        signal.signal(signal.SIGCHLD, self._on_child)
        _set_subreaper(True)  # so that no process that an import starts goes unseen
        collecting = gc.isenabled()
        gc.disable()  # which saves a quarter of the time
        try:
            self._loader.load(recipe, recipe["skipped"])
            self.preloaded = Preloaded(self._title, recipe, self._loader)
        except NotForkSafeError as error:
            self._send(unfit=str(error)[:500], module=error.module)
            os._exit(0)
        except Exception as error:
            self._send(unfit=f"the warm parent failed: {error!r}"[:500])
            os._exit(0)
        gc.collect()
        gc.freeze()  # otherwise a rank's first full collection would copy every page
        if collecting:
            gc.enable()
        sys.stdout.flush()
        sys.stderr.flush()
        _set_subreaper(False)
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN) or signal.SIG_DFL  # no reaping
        self._send(loaded=[name for name in recipe["named"] if name in sys.modules])

    def _start_run(self, request: dict[str, Any], folder: str, listener: int, log: int) -> rank.Start:
        """Returns only in the forks of this process, which itself becomes the supervisor."""
        os.setsid()
        _set_subreaper(True)
        _print_to(log)
        self._title.label({"GANG_RUN_DIR": request["cwd"]})
        stubs = None if request["ranks"] else stub_server.listen(folder)
        links: dict[int, int] = {}
        for _ in range(request["ranks"] or 1):
            ours, theirs = socket.socketpair()
            pid = os.fork()
            if pid == 0:
                for descriptor in (self._agent.detach(), ours.detach(), listener, *links.values()):
                    os.close(descriptor)
                self._title.die_first()  # A fork that waits for the next attempt holds the zygote's memory.
                if stubs is None:
                    start = rank.start_from(theirs)
                    self._title.die_in_turn()
                    return start
                return stub_server.StubServer(folder, stubs, theirs).serve(self._obstacle)
            theirs.close()
            links[pid] = ours.detach()
        return self._become_supervisor(request, listener, links)

    def _obstacle(self, start: rank.Start) -> str | None:
        """A shell script may have chosen another Python, or installed packages, since the run began."""
        self._title.die_in_turn()
        options, words = recorder.split_command(start.argv) or ([], [""])
        if not self.preloaded.is_same_python(start.python, options, start.env):
            return "its command starts another Python, or gives it other options"
        if recorder.program_name(words) in recorder.LAUNCHERS:
            return None  # the check for its first worker covers it
        return self.preloaded.changed_file()

    def _become_supervisor(self, request: dict[str, Any], listener: int, links: dict[int, int]) -> NoReturn:
        os.chdir(request["cwd"])
        for descriptor in (listener, *links.values()):
            os.set_inheritable(descriptor, True)
        argv = [str(listener) if word is None else word for word in request["argv"]]
        children = {_FORKS if request["ranks"] else _STUB_SERVER: json.dumps(list(links.items()))}
        self._send(forked=True)  # Raises if the agent has given up waiting.
        os.execve(argv[0], argv, {**request["env"], **children})

    def _send(self, **fields: object) -> None:
        self._agent.send(json.dumps(fields).encode())


def _connect(link: str) -> socket.socket:
    if link.isdecimal():
        return socket.socket(fileno=int(link))
    agent, folder = (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET),
        os.open(os.environ["GANG_RUN_DIR"], os.O_PATH),
    )
    agent.connect(f"/proc/self/fd/{folder}/{link}")
    os.close(folder)
    return agent


def _set_subreaper(wanted: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(wanted), 0, 0, 0)


def _print_to(log: int) -> None:
    for number in (1, 2):
        os.dup2(log, number)
    os.close(log)
