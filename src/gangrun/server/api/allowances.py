"""The queues and priorities that the policy leaves open to a user. Administrators have them all."""

from fnmatch import fnmatchcase

from gangrun.model.errors import DeniedError
from gangrun.model.policy import Policy, UserPolicy
from gangrun.server.accounts.caller import Caller


def check_queue(policy: Policy, caller: Caller, queue: str) -> None:
    if caller.is_admin:
        return
    user = caller.user or ""
    queues = policy.users.get(user, UserPolicy()).queues
    if not _admits(queues, queue):
        raise DeniedError(
            f"Queue {queue} is not open to {user}: choose from {', '.join(queues)}, or ask an administrator."
        )
    if not _admits(policy.queue(queue).users, user):
        raise DeniedError(
            f"Queue {queue} is kept for other users than {user}: see `gang queues`, or ask an administrator."
        )


def check_priority(policy: Policy, caller: Caller, priority: int) -> None:
    own = policy.users.get(caller.user or "", UserPolicy()).max_priority
    highest = policy.max_priority if own is None else own
    if highest is not None and priority > highest and not caller.is_admin:
        raise DeniedError(
            f"Priority {priority} is above {highest}, the highest open to {caller.user}: "
            "choose a lower one, or ask an administrator."
        )


def _admits(patterns: tuple[str, ...], name: str) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
