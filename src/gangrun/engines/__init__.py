"""Platforms that supply a queue's nodes. These names are all that an engine needs."""

from gangrun.engines.interface import INDEX_VARIABLE, Engine, Request, ThrottledError, Ticket
from gangrun.model.allocation import NodeReport, NodeState, Traits
from gangrun.model.errors import DeniedError, InvalidError, UnreachableError

__all__ = [
    "INDEX_VARIABLE",
    "DeniedError",
    "Engine",
    "InvalidError",
    "NodeReport",
    "NodeState",
    "Request",
    "ThrottledError",
    "Ticket",
    "Traits",
    "UnreachableError",
]
