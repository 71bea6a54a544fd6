"""gangrun: a gang scheduler and launcher for multi-node ML training."""

from __future__ import annotations

__version__ = "0.1.0"
__all__ = ["Checkpoint", "Info", "checkpoint", "info", "last_checkpoint", "should_stop"]

# Names load on first use, because the command line and every keeper import this package too.
_HOMES = {
    "Checkpoint": "worker.checkpoints",
    "Info": "worker.identity",
    "checkpoint": "worker.checkpoints",
    "info": "worker.identity",
    "last_checkpoint": "worker.checkpoints",
    "should_stop": "worker.stopping",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gangrun.worker.checkpoints import Checkpoint, checkpoint, last_checkpoint
    from gangrun.worker.identity import Info, info
    from gangrun.worker.stopping import should_stop
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gangrun' has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"gangrun.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
