"""Tells the supervisor how a Python's main thread ended. See `supervisor.exit_notes`.

`sitecustomize` has the hooks, and loads this file by its path only when there is something to report.
"""

import os
import sys

_SOCKET = "exits.sock"
_ANSWER_S = 3.0
_FIRST_LINES, _LAST_LINES = 20, 60
_MOST_PARTS = 300
_LONGEST_LINE = 1 << 15
"""Much longer than what the supervisor keeps, so that a secret which is cut here is never shown."""


class Reporter:
    """Sends the exit notes of one Python process."""

    def __init__(self, run_folder: str, rank: str) -> None:
        self._folder, self._rank = run_folder, rank
        self._may_skip_unloading = False

    def start(self) -> None:
        """An earlier Python has failed. Its shell script may have gone on, or it may have called `exec`."""
        self._send("started", 0, None)

    def exit(self, requested: SystemExit) -> None:
        code, handled = requested.code, requested.__context__
        status = 0 if code is None else code & 0xFF if isinstance(code, int) else 1
        self._may_skip_unloading = type(requested).__name__ == "SIGTERMException"  # Lightning's
        # Hydra and many scripts print an exception, and exit inside the `except` block.
        if isinstance(handled, Exception):
            if status:
                _offer_post_mortem(handled)
            self._send("exit", status, handled)
        elif status:
            self._send("exit", status, None)

    def uncaught(self) -> None:
        error = sys.last_value
        if error is None or not _reached_the_interpreter(error):
            return
        if isinstance(error, KeyboardInterrupt):
            # Formatting may run `eval`, after which the interpreter no longer exits by SIGINT.
            self._send("uncaught", 130, None)
        else:
            _offer_post_mortem(error)
            self._may_skip_unloading = True
            self._send("uncaught", 1, error)

    def finish(self) -> None:
        """Tells the supervisor that threads and `atexit` hooks have ended, so it may end this process.

        Not after the script's own `sys.exit`, because unloading modules flushes the files left open.
        """
        if self._may_skip_unloading:
            sys.stdout.flush()
            sys.stderr.flush()
            self._send("finished", 0, None)

    def _send(self, event: str, status: int, error: "BaseException | None") -> None:
        sockets = __import__("_socket")
        text = "" if error is None else _format(error)
        folder = os.open(self._folder, os.O_PATH)  # the full path may be too long for a socket
        link = sockets.socket(sockets.AF_UNIX)
        try:
            link.settimeout(_ANSWER_S)
            link.connect(f"/proc/self/fd/{folder}/{_SOCKET}")
            link.sendall(f"{event} {self._rank} {status}\n{text}".encode(errors="replace"))
            link.shutdown(sockets.SHUT_WR)
            link.recv(1)  # The supervisor needs this process alive, to see whether it is a rank or a helper.
        finally:
            link.close()
            os.close(folder)


def _offer_post_mortem(error: BaseException) -> None:
    """Before the supervisor hears of the failure, after which it would soon kill the process."""
    if "GANG_POST_MORTEM" in os.environ and error.__traceback__ and type(error).__name__ != "BdbQuit":
        from contextlib import suppress

        with suppress(BaseException):
            __import__("pdb").post_mortem(error.__traceback__)


def _reached_the_interpreter(error: BaseException) -> bool:
    """pytest, consoles and C extensions also set `sys.last_value`, for exceptions that they handle."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None:
        return isinstance(error, SyntaxError)  # in the main script itself
    frame = trace.tb_frame
    return frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy")


def _format(error: BaseException) -> str:
    import traceback

    lines = []
    for part in traceback.format_exception(type(error), error, error.__traceback__)[-_MOST_PARTS:]:
        own = part.rstrip("\n").split("\n") + [""] * part.endswith("\n\n")
        if len(own) > _FIRST_LINES + _LAST_LINES:
            own[_FIRST_LINES:-_LAST_LINES] = ["..."]
        lines += [line[:_LONGEST_LINE] for line in own]
    return "\n".join(lines)
