"""What an engine does: start N agents when asked, say how they are, and give them back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, Literal, TypeVar

from msgspec import Struct

from gangrun.model.allocation import NodeReport, Traits
from gangrun.model.errors import UnreachableError
from gangrun.model.spec import JobSpec

INDEX_VARIABLE = "GANG_NODE_INDEX"
S = TypeVar("S", bound=Struct)


class ThrottledError(UnreachableError):
    """The platform asks for fewer calls."""

    def __init__(self, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Request(Struct, frozen=True, kw_only=True):
    """Run `command` once on each of `nodes` nodes."""

    key: str
    """Names this request for ever, and is how it is found again: put it in a name or a label.

    It is a DNS label of at most 50 characters that starts with `gang-`. Node I joins as `KEY-I`.
    """
    again: bool = False
    """It may have been sent before, wholly or in part."""
    nodes: int
    gpus: int | Literal["all"]
    """On each node, as are the next two."""
    cpus: float | None
    """None only with GPUs: the site's share for that many."""
    mem_bytes: int | None
    """None: the site's default."""
    time_s: float | None
    """The longest that the job can use the nodes for, setting up and stopping included."""

    command: list[str]
    """The agent's, the same on every node. Run it with no shell, or quote each word."""
    env: dict[str, str]
    """For the agent, which also needs its node's index: see `Engine.index_variable`."""
    secrets: dict[str, str]
    """More variables for the agent. Keep them out of command lines, and from whoever else can list jobs."""

    job: str
    user: str
    spec: JobSpec
    """For its name, image, grace period and so on, which are users' text. Its variables are left out."""


class Ticket(Struct, frozen=True, kw_only=True):
    """An earlier request."""

    key: str
    nodes: int
    handle: str | None
    """What `ask` returned. None only in `give_back`, if it never did: look for the key."""


class Engine(ABC, Generic[S]):
    """One for each queue, made again when the queue's settings change.

    Its methods block. They run in a thread of the server, one at a time (but see `describe`), and each
    should time out within a minute. It needs no memory, and no retries: the server has both. They raise

    - `InvalidError` if this request is refused (an unknown partition, too many GPUs). It is given back,
      and the job stays queued and asks again later, while others go ahead;
    - `DeniedError` or `UnreachableError` if the platform cannot be used at all, and `ThrottledError` if it
      asks for a pause. The same call is made again later;
    - `ImportError`, which becomes advice to install `extra`. So import the platform's client inside them.

    `gang why` shows the message. An engine must never restart or replace a node, nor let the platform do
    so, and should keep the other nodes when one ends: the server makes a new request for what is missing.

    An agent exits 0 when the server dismisses it, node 0 last. On SIGTERM it has its gang stop together,
    as preempted, which takes up to `spec.grace_s`. SIGURG does the same, for a time limit that is near.
    """

    Settings: ClassVar[type[Struct]]
    """The keys of `[queues.NAME.engine]`, other than those of `EnginePolicy`.

    A field `wait_s` is written `wait = "5m"`, and `shm_bytes` as `shm = "8G"`. A `dict[str, Any]` holds
    any table. Dry runs show them, so credentials come from the server's own environment or files.
    """
    traits: ClassVar[Traits] = Traits()
    extra: ClassVar[str | None] = None
    """The extra of gangrun that installs the platform's client."""
    index_variable: ClassVar[str] = INDEX_VARIABLE
    """Where an agent reads its index, from 0. Name the platform's own, or set this one on each node."""
    gang_command: ClassVar[tuple[str, ...]] = ("gang",)
    """How to run `gang` on a node, unless the queue's `command` says."""
    runs_image: ClassVar[bool] = False
    """The agent itself runs in the job's image, with its mounts, and so starts no container."""
    poll_size: ClassVar[int] = 100
    """The most tickets in one call of `poll`."""

    def __init__(self, settings: S) -> None:
        """Does no I/O."""
        self.settings = settings

    @abstractmethod
    def describe(self, request: Request) -> str:
        """What `ask` would send, for `gang run --dry-run`. The values of its secrets are stand-ins.

        It is also called at each submission, from any thread, and an `InvalidError` then refuses the job.
        It must not need the platform, or its client.
        """

    @abstractmethod
    def ask(self, request: Request) -> str:
        """Returns the platform's own id for it, which users see, without waiting for nodes.

        With `request.again`, first look for the key, finish what was begun, and make nothing twice.
        """

    @abstractmethod
    def poll(self, tickets: Sequence[Ticket]) -> Mapping[str, Sequence[NodeReport]]:
        """By key, a report for each node, by index. Use as few calls as the platform allows.

        Leave a key out only if the platform no longer knows it: all its nodes then count as ended.
        """

    @abstractmethod
    def give_back(self, ticket: Ticket, *, failed: bool) -> None:
        """Ends whatever of the request waits or runs, and removes what was made for it.

        It comes at least once for every request, even one that was refused, half made, never sent or is
        long gone. Agents that had joined have been given a few seconds to exit. With `failed`, the job or
        one of these nodes failed, and records that explain it may stay.
        """
