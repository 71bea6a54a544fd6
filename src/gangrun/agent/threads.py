"""Blocking work, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from gangrun.agent import acting

T = TypeVar("T")
_local = threading.local()


class _AbandonedError(Exception):
    pass


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a long transfer neither waits for a pool nor delays the agent's exit."""
    result: Future[T] = Future()
    abandoned, account = threading.Event(), acting.current()

    def run() -> None:
        _local.abandoned = abandoned
        if result.set_running_or_notify_cancel():
            try:
                with acting.acting(account):
                    outcome = work(*arguments)
                result.set_result(outcome)
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        abandoned.set()


def abandonment_check() -> Callable[..., None]:
    """For work started by `in_thread`: a call, good in any thread, that raises once nobody waits for it."""
    abandoned: threading.Event = _local.abandoned

    def check(*_: object) -> None:
        if abandoned.is_set():
            raise _AbandonedError

    return check


async def wait_for_event(event: asyncio.Event, timeout_s: float | None) -> None:
    """Returns when the event is set or the time is up, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()


async def cancel(task: "asyncio.Future[Any] | None") -> None:
    """Cancels a task and waits until it has let go of what it held."""
    if task is not None and not task.done():
        task.cancel()
        await asyncio.wait([task])
