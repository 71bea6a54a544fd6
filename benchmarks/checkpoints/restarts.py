"""Saves and restarts on hosts made of namespaces. Bytes are counted at each host's network interface."""

import io
import re
import shutil
import statistics
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil
from support.files import files_under, stat_each
from support.hosts import HostsCluster
from support.waiting import until

from benchmarks.checkpoints import baselines
from benchmarks.meters import cpu_seconds

_WORKLOAD = Path(__file__).parents[1] / "workloads/save_parts.py"
_RESTARTS = 3


class _Job:
    def __init__(self, cluster, nodes, files, file_bytes, *, sharded):
        self._cluster, self._nodes, self.attempt = cluster, nodes, 1
        self._signals = cluster.root / f"signals-{files}-{sharded}"
        self._signals.mkdir()
        arguments = (self._signals, files, file_bytes, int(sharded))
        self.id = cluster.submit("-N", nodes, "--retries", 20, _WORKLOAD.name, *arguments)
        self._started_at()

    @property
    def nodes(self):
        return self._cluster.job(self.id)["attempts"][-1]["nodes"]

    def save(self):
        """Returns once the store has the checkpoint."""
        (self._signals / "save").touch()
        self._cluster.wait_for_job(self.id, lambda view: view["checkpoints"])

    def wait_for_copies(self):
        self._cluster.wait_for_job(self.id, lambda view: view["checkpoints"][0]["copied"])

    def kill_rank(self):
        """Returns the seconds until all ranks have started again."""
        (self._signals / f"die-{self.attempt}").touch()
        return self.restarted() - float((self._signals / f"died-{self.attempt - 1}").read_text())

    def restarted(self):
        self.attempt += 1
        return self._started_at()

    def _started_at(self):
        def notes():
            paths = list(self._signals.glob(f"started-{self.attempt}-*"))
            return paths if len(paths) == self._nodes else None

        paths = until(notes, lambda: f"attempt {self.attempt}:\n{self._cluster.describe(self.id)}", 180)
        return max(float(path.read_text()) for path in paths)


class _Meter:
    """Counts from when it is made."""

    def __init__(self, cluster):
        self._hosts = cluster.lan.hosts
        self._before = {name: host.traffic()[1] for name, host in self._hosts.items()}

    def sent(self, *names):
        """By those hosts, or by all."""
        return sum(self._hosts[name].traffic()[1] - self._before[name] for name in names or self._before)


@contextmanager
def _cluster(folder, nodes):
    try:
        with redirect_stdout(io.StringIO()), HostsCluster(folder) as cluster:  # It prints its logs.
            for timeout in ("node_lost", "gang_lost"):
                cluster.gang("policy", "set", f"timeouts.{timeout}", "5s")
            cluster.copy(_WORKLOAD)
            cluster.add_nodes(nodes)
            yield cluster
    finally:
        shutil.rmtree(folder)


def _peak_bytes(daemons):
    alive = [daemon.process.pid for daemon in daemons if daemon.process.poll() is None]
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in alive]
    return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 for status in statuses)


def restarts(folder, nodes, part_bytes):
    """Yields each measure's name and value. Each node has one rank."""
    total = nodes * part_bytes
    with _cluster(folder, nodes) as cluster:
        job = _Job(cluster, nodes, 1, part_bytes, sharded=True)
        job.save()
        job.wait_for_copies()
        plain = [baselines.write_file(folder / f"plain-{rank}", part_bytes) for rank in range(nodes)]
        yield from _in_place(cluster, job, plain, total)
        yield from _one_replaced(cluster, job, plain[0], part_bytes)
        for path in plain:
            path.unlink()
        peaks = [_peak_bytes(cluster.nodes.values())]
        yield "all new", _from_store(cluster, job) / total
        cluster.cancel_everything()

        # Every node gets all of an unsharded checkpoint, so the whole has the size of one sharded part.
        job = _Job(cluster, nodes, 1, part_bytes // nodes, sharded=False)
        job.save()
        peaks.append(_peak_bytes(cluster.nodes.values()))
        yield "all new, unsharded", _from_store(cluster, job) / part_bytes
        yield "agent memory", max(*peaks, _peak_bytes(cluster.nodes.values()))
        yield "server memory", _peak_bytes([cluster.server])


def _sizes(cluster, nodes):
    for name in nodes:
        for path, status in stat_each(files_under(cluster.nodes[name].data)):
            yield path, status.st_size


def _in_place(cluster, job, plain, total):
    sent, restart_s, read_s, nodes = [], [], [], job.nodes
    for _ in range(_RESTARTS):
        read_s.append(baselines.cold_read_s(plain))
        baselines.drop_from_page_cache(path for path, size in _sizes(cluster, nodes) if size >= 2**20)
        meter = _Meter(cluster)
        restart_s.append(job.kill_rank())
        sent.append(meter.sent())
        assert job.nodes == nodes
    yield "in place", max(sent) / total
    yield "restart", statistics.median(restart_s)
    yield "cold read", statistics.median(read_s)
    yield "restart / cold read", statistics.median(restart_s) / statistics.median(read_s)


def _one_replaced(cluster, job, plain, part_bytes):
    *_, holder, lost = job.nodes
    (spare,) = cluster.add_nodes(1)
    sender, receiver = cluster.lan.host(holder), cluster.lan.host(spare.name)
    plain_rate = statistics.median(baselines.plain_tls_rate(sender, receiver, plain) for _ in range(3))
    for path, size in _sizes(cluster, job.nodes):  # Both copies are read from the page cache.
        if size == part_bytes:
            baselines.read(path)
    meter = _Meter(cluster)
    rate = baselines.receive_rate(receiver, part_bytes, lambda: cluster.nodes[lost].crash())
    job.restarted()
    yield "one replaced", meter.sent() / part_bytes
    yield "one replaced, from the store", meter.sent("server") / part_bytes
    yield "move", rate
    yield "plain copy", plain_rate
    yield "move / plain copy", rate / plain_rate
    cluster.destroy(lost)


def _from_store(cluster, job):
    """Replaces all of the job's nodes, and returns the bytes that the server sent."""
    old = job.nodes
    cluster.destroy(*old)
    for name in old:
        cluster.wait_for_node(name, "lost")
    meter = _Meter(cluster)
    cluster.add_nodes(len(old))
    job.restarted()
    return meter.sent("server")


def small_files(folder, files):
    with _cluster(folder, 2) as cluster:
        job = _Job(cluster, 2, files // 2, 1024, sharded=True)
        server = [psutil.Process(cluster.server.process.pid)]
        before = cpu_seconds(server)
        job.save()
        yield "small file", (cpu_seconds(server) - before) / files
