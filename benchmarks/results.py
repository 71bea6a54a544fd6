"""Samples, saved as they come, one JSON object to a line. Several runs may share a file."""

import fcntl
import json
import os
import platform
import re
import subprocess
import time
import uuid
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.meters import cpu_seconds


class Recorder:
    def __init__(self, path, settings):
        self._path, self._common = path, {"run": uuid.uuid4().hex, "machine": _machine(), **settings}
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, measure, who, value=None, *, failure=None, **more):
        """`failure` says why there is no value."""
        sample = {"measure": measure, "who": who, "value": value, "failure": failure, "at": time.time()}
        with self._path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps({**self._common, **more, **sample}), file=file)


def newest(path):
    """By measure and contender, the samples of the last run that took any."""
    found = {}
    for sample in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        samples = found.setdefault(sample["measure"], {}).setdefault(sample["who"], [])
        if samples and samples[-1]["run"] != sample["run"]:
            samples.clear()
        samples.append(sample)
    return found


def busy_share():
    """Of all cores, just now, by anything but this process. It tells whether the machine is free."""
    me, before, span = [psutil.Process()], psutil.cpu_times(), 0.5
    own = cpu_seconds(me)
    time.sleep(span)
    idle = sum(psutil.cpu_times()[3:5]) - sum(before[3:5]) + cpu_seconds(me) - own
    return min(1, max(0, 1 - idle / span / os.cpu_count()))


def _machine():
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    pinned = (Path(__file__).parents[1] / "tests/environments/ray.txt").read_text()
    try:
        slurm = subprocess.run(["slurmd", "-V"], capture_output=True, text=True).stdout.split()[-1]
    except (OSError, IndexError):
        slurm = "absent"
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release().partition('-')[0]}, "
        f"Python {platform.python_version()}, torch {version('torch')}, Slurm {slurm}, "
        f"Ray {pinned.partition('==')[2].strip()}"
    )
