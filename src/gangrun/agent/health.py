"""Checks that take a node out of service for as long as they fail."""

import asyncio
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from gangrun.agent.gpus import Gpus
from gangrun.agent.threads import in_thread
from gangrun.model.units import format_size

_LEAST_FREE_BYTES = 256 << 20
_LEAST_FREE_SHARE = 0.02
_PATIENCE_S = 60


async def find_problem(data: Path, gpus: Gpus, script: str | None, env: dict[str, str]) -> str | None:
    try:
        async with asyncio.timeout(_PATIENCE_S):
            problem = await in_thread(lambda: _disk_problem(data) or gpus.problem())
            return problem or (await _script_problem(script, env) if script else None)
    except TimeoutError:
        return f"its health checks did not finish in {_PATIENCE_S} s"
    except OSError as error:  # no memory, processes or descriptors to spare
        return f"its health check could not be started: {error}"


def _disk_problem(data: Path) -> str | None:
    try:
        disk = shutil.disk_usage(data)
    except OSError as error:
        return f"its data folder {data} cannot be read: {error.strerror}"
    if disk.free < min(_LEAST_FREE_BYTES, disk.total * _LEAST_FREE_SHARE):
        return f"its disk is full: {format_size(disk.free)} free in {data}"
    return None


async def _script_problem(script: str, env: dict[str, str]) -> str | None:
    process = await asyncio.create_subprocess_shell(
        script,
        env=env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:  # not yet reaped, so the group is still its own
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == 0:
        return None
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return f"its health check failed: {last_line or f'exit status {process.returncode}'}"
