"""Runs as `sitecustomize` in every Python process of a job, so that scripts need no change and no install."""

import os
import sys


def _lend_gangrun() -> None:
    # Last on the path: a gangrun that the job installed itself wins.
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "packages"))


def _offer_stacks() -> None:
    """faulthandler works even while the interpreter is stuck in a collective, and needs no ptrace rights."""
    import faulthandler

    path = os.path.join(os.environ["GANG_RUN_DIR"], "stacks", os.environ["RANK"])
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.register(int(os.environ["GANG_STACK_SIGNAL"]), descriptor, all_threads=True)


def _run_the_hidden_one() -> None:
    """This file shadows any `sitecustomize` of the environment's own."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _lend_gangrun()
    try:  # noqa: SIM105 (contextlib would slow the start of every process)
        _offer_stacks()
    except (KeyError, OSError):
        pass
    _run_the_hidden_one()
