"""What the machine, and a rank's processes, are using. It blocks."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gangrun.keeper.family import Process

Figures = dict[str, float]
_BLOCKED_ON_PEERS = (b"futex", b"wait_woken", b"sk_wait_data", b"stream_read", b"stream_data_wait")


class Rates:
    """Turns counters into amounts a second."""

    def __init__(self) -> None:
        self._before: Figures = {}
        self._at = 0.0

    def of(self, counters: Figures) -> Figures:
        before, now = self._before, time.monotonic()
        elapsed, self._before, self._at = now - self._at, counters, now
        return {
            name: max(0.0, counters[name] - before[name]) / elapsed for name in counters if name in before
        }


def node_figures(rates: Rates, folder: Path) -> Figures:
    cpu, memory = psutil.cpu_times(), psutil.virtual_memory()
    counters = {"cpu": cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq, **_network()}
    with suppress(OSError, NotImplementedError, ValueError):
        if disk := psutil.disk_io_counters():
            counters |= {"disk_read": disk.read_bytes, "disk_write": disk.write_bytes}
    used = {"memory": memory.total - memory.available, "disk_free": shutil.disk_usage(folder).free}
    return {**rates.of(counters), **used}


def _network() -> Figures:
    links = {name: link for name, link in psutil.net_io_counters(pernic=True).items() if name != "lo"}
    # Bonds and bridges would count the same bytes again.
    real = [link for name, link in links.items() if Path("/sys/class/net", name, "device").exists()]
    counted = real or list(links.values())
    return {
        "network_in": sum(link.bytes_recv for link in counted) + _rdma("port_rcv_data"),
        "network_out": sum(link.bytes_sent for link in counted) + _rdma("port_xmit_data"),
    }


def _rdma(counter: str) -> int:
    """It bypasses the interfaces' counters, and is counted in words of four bytes."""
    total = 0
    for path in Path("/sys/class/infiniband").glob(f"*/ports/*/counters/{counter}"):
        with suppress(OSError, ValueError):
            total += 4 * int(path.read_bytes())
    return total


def rank_figures(rates: Rates, processes: list[Process]) -> Figures:
    counters, memory = dict.fromkeys(("cpu", "disk_read", "disk_write"), 0.0), 0.0
    for member in processes:
        with suppress(psutil.Error):
            process = psutil.Process(member.pid)
            counters["cpu"] += sum(process.cpu_times()[:4])
            memory += process.memory_info().rss
            with suppress(AttributeError, ValueError, RuntimeError):  # a kernel that does not count it
                disk = process.io_counters()
                counters["disk_read"] += disk.read_bytes
                counters["disk_write"] += disk.write_bytes
    return {**rates.of(counters), "memory": memory} if memory else {}


def is_waiting(process: Process) -> bool:
    """Whether its main thread is blocked on a lock or a socket, as it is in a collective.

    Sleeping, reading a disk and polling a data loader's pipe are the rank's own doing, and do not count.
    """
    where = process.read("wchan")
    return any(word in where for word in _BLOCKED_ON_PEERS)
