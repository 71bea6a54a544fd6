"""Keeps the ranks of a job from each training a model of their own, when the script means to train one.

The ranks may also be independent on purpose. The sign of that is code that looks at its rank, or that takes
its work from elsewhere.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any, Iterator

import gangrun
from gangrun.worker.errors import LaunchError

# The patterns are not compiled here, because that would slow every warm restart.
_VARIABLE = r"(?<!\w)((?:LOCAL_|NODE_|GROUP_|ROLE_|GANG_)?RANK|GANG_NODE_NAME|SLURM_(?:PROC|NODE|LOCAL)ID)\b"
_SETS = _VARIABLE + r"""(?:["']\]\s*=(?!=)|=|["']:)"""
_OTHER_SIGNS = (
    r"gangrun\.info|from gangrun import|mpi4py|\boptuna\b|wandb\W+agent|filelock|flock|\bredis\b|gethostname"
)
_MAX_FILE_CHARS = 500_000
_MOST_FILES = 200
_WAYS_OUT = (
    "Let gangrun start the workers: take each one's place from RANK and WORLD_SIZE, and call "
    "`init_process_group()` with no address. Or run on one node with `--procs 1`. "
    "If the ranks are meant to work apart, add `--env GANG_INDEPENDENT=1`."
)


def signs_of_own_work(source: str) -> set[str]:
    """What shows that copies of this code do different work: mostly, the rank variables that it reads."""
    named, assigned, others = (set(re.findall(each, source)) for each in (_VARIABLE, _SETS, _OTHER_SIGNS))
    return (named - assigned) | others


def patch(module: Any) -> None:
    env = os.environ
    if "GANG_RANK" not in env or "GANG_EXEC_ID" in env or env.get("GANG_STEP") == "part":
        return
    if module.__name__ != "torch":
        if "PET_NNODES" not in env and "GANG_SBATCH_DIR" not in env:
            _start_one_worker(module)
    # A group that spans the gang has its rank 0 in the job's rank 0.
    elif (
        env["GANG_RANK"] != "0"
        and env.get("GANG_INDEPENDENT", "0") == "0"
        and module.distributed.is_available()
    ):
        _watch_groups(module)


def _watch_groups(torch: Any) -> None:
    c10d = torch.distributed.distributed_c10d
    update, create_optimizer = c10d._update_default_pg, torch.optim.Optimizer.__init__

    @functools.wraps(update)
    def update_and_check(group: Any, *arguments: Any, **keywords: Any) -> Any:
        result = update(group, *arguments, **keywords)
        if group is not None and group.rank() == 0 and not _has_own_work(callers := _callers()):
            problem = (
                f"rank {os.environ['GANG_RANK']} has formed a process group of {group.size()} without the "
                "job's other ranks, so each rank would train a separate model"
            )
            if group.size() > 1 and callers and not _is_installed(callers[0]):
                raise LaunchError(f"{problem}. {_WAYS_OUT}")

            # A library may have a group only to serve a model, so wait for a sign of training.
            @functools.wraps(create_optimizer)
            def check_first(*arguments: Any, **keywords: Any) -> None:
                if group.size() > 1:
                    raise LaunchError(f"{problem}. {_WAYS_OUT}")
                torch.optim.Optimizer.__init__ = create_optimizer
                print(f"gangrun: warning: {problem}. {_WAYS_OUT}", file=sys.stderr)
                create_optimizer(*arguments, **keywords)

            torch.optim.Optimizer.__init__ = check_first
        return result

    c10d._update_default_pg = update_and_check


def _start_one_worker(api: Any) -> None:
    """Each of the node's ranks has started a launcher. So each launcher starts only its own rank's worker."""
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def launch_own_worker(
        config: Any, entrypoint: Any, arguments: list[Any], *more: Any, **named: Any
    ) -> Any:
        env = os.environ
        fits = config.nproc_per_node in (1, int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]))
        # A script that looks at its rank may start the launcher in only some ranks, or with other arguments.
        if not fits or sys.modules["torch.distributed"].is_initialized() or _has_own_work([]):
            return launch_agent(
                config, entrypoint, arguments, *more, **named
            )  # `patches.torchrun` refuses it.
        env.update(MASTER_ADDR=env["GANG_MASTER_ADDR"], MASTER_PORT=env["GANG_MASTER_PORT"])
        if callable(entrypoint):
            return {int(env["RANK"]): entrypoint(*arguments)}
        command = [entrypoint, *(str(word).replace("${local_rank}", env["LOCAL_RANK"]) for word in arguments)]
        if os.path.basename(sys.argv[0]) in ("torchrun", "accelerate", "accelerate-launch"):
            sys.stdout.flush()
            os.execvp(command[0], command)
        if code := subprocess.call(command):
            sys.exit(code if code > 0 else 128 - code)
        return {int(env["RANK"]): None}

    api.launch_agent = launch_own_worker


def _is_installed(path: str) -> bool:
    return bool(re.search(r"/(site|dist)-packages/", path)) or path.startswith(
        (os.path.dirname(os.__file__), f"{sys.prefix}/bin/", f"{sys.base_prefix}/bin/", "<")
    )


def _is_ours(path: str) -> bool:
    package = os.path.dirname(str(gangrun.__file__))
    return path.startswith((f"{package}/", f"{os.environ['GANG_RUN_DIR']}/")) or bool(
        re.search(r"/packages/gangrun/|/sitecustomize\.py", path)
    )


def _callers() -> list[str]:
    """The files on the stack, innermost first, without torch's and gangrun's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    torch = os.path.dirname(str(sys.modules["torch"].__file__))
    return [file for file in files if not (file.startswith(f"{torch}/") or _is_ours(file))]


def _has_own_work(more_files: list[str]) -> bool:
    return "GANG_SHELL_READS_RANK" in os.environ or bool(signs_of_own_work("\n".join(_sources(more_files))))


def _sources(more_files: list[str]) -> Iterator[str]:
    """The job's own loaded modules, the commands that led to this process, and the scripts that they run."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    pid = os.getpid()
    with suppress(OSError):
        while b"GANG_RANK=" in _read_proc(pid, "environ"):
            words = os.fsdecode(_read_proc(pid, "cmdline")).split("\0")
            yield " ".join(words)
            files += [word for word in words[1:] if not word.startswith("-")][:1]
            pid = int(_read_proc(pid, "stat").rpartition(b")")[2].split()[1])
    own = [file for file in files if isinstance(file, str) and not (_is_installed(file) or _is_ours(file))]
    for path in list(dict.fromkeys([*more_files, *own]))[:_MOST_FILES]:
        if os.path.isfile(path):
            with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
                yield file.read(_MAX_FILE_CHARS)


def _read_proc(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
