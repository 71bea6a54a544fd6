"""After an uncaught exception, mpi4py would wait in MPI_Finalize for peers that are waiting for it."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any


def patch(_: Any) -> None:
    report = sys.excepthook

    def report_and_abort_at_exit(*error: Any) -> None:
        report(*error)
        import_module("mpi4py.run").set_abort_status(1)

    sys.excepthook = report_and_abort_at_exit
