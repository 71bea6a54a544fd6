"""`gang`, but killed the moment that an engine has taken a request, before it can record that."""

import os
import signal
import sys

from gangrun.cli.main import main
from gangrun.engines.registry import engine_type

engine = engine_type(sys.argv.pop(1))
real_ask = engine.ask


def ask_and_die(self, request):
    real_ask(self, request)
    os.kill(os.getpid(), signal.SIGKILL)


engine.ask = ask_and_die
main()
