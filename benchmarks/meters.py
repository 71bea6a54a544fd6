"""What other processes have used."""

import time
from contextlib import suppress

import psutil

_SCHEDULER_CLOCK = 2


def cpu_seconds(processes):
    """To the nanosecond, from the clock that clock_getcpuclockid(3) names; /proc counts only in ticks."""
    total = 0.0
    for process in processes:
        with suppress(OSError):
            total += time.clock_gettime(~process.pid << 3 | _SCHEDULER_CLOCK)
    return total


def pss_bytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
