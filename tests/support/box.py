"""A throwaway machine with no route out, for what must not touch the real one. Needs root.

It has its own network, processes, mounts, host name and cgroups, and all of them end with it, even if the
tests are killed. It shares the real file system, except for /run, /var/lib, /var/log and /dev/shm.
"""

import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from support.cluster import Cluster, Daemon, clean_environment, send
from support.waiting import PATIENCE_S, need, until

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
_OUTSIDE = """
(
    {join}
    exec unshare --net --pid --fork --mount-proc --uts --ipc --cgroup sh -ec {inside}
)
for attempt in $(seq 600); do
    for cgroup in {cgroups}; do
        [ -d "$cgroup" ] || continue
        find "$cgroup" -depth -type d -delete 2>/dev/null || {{ sleep 0.1; continue 2; }}
    done
    exit 0
done
exit 1
"""
_INSIDE = """
hostname box
mount -t sysfs sysfs /sys
{mount_cgroups}
for folder in /run /var/lib /var/log /dev/shm; do mount -t tmpfs tmpfs $folder; done
chmod 755 /run /var/lib /var/log
mount --bind {folder}/hosts /etc/hosts
mount --bind {folder}/resolv.conf /etc/resolv.conf
mount --make-rshared /
ip link set lo up
ip link add eth0 address 02:00:00:00:00:01 up type bridge
ip address add {address}/24 dev eth0
echo up
exec catatonit -- cat
"""
_HOST = """
ip netns add {name}
ip link add port{number} type veth peer name eth0 netns {name}
ip link set port{number} master eth0 up
ip -n {name} link set lo up
ip -n {name} link set eth0 up
ip -n {name} address add {address}/24 dev eth0
touch /run/uts-{name}
unshare --uts=/run/uts-{name} hostname {name}
"""


def _own_cgroups():
    """This process's folder in each hierarchy, by controllers; on cgroup v2 there is one, named ''."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {
        controllers: Path("/sys/fs/cgroup", controllers.removeprefix("name="), path.lstrip("/"))
        for _, controllers, path in rows
        if controllers or len(rows) == 1
    }


def _cgroup_mounts(hierarchies):
    if "" in hierarchies:
        return "mount -t cgroup2 cgroup2 /sys/fs/cgroup"
    lines = ["mount -t tmpfs tmpfs /sys/fs/cgroup"]
    for controllers in hierarchies:
        folder = f"/sys/fs/cgroup/{controllers.removeprefix('name=')}"
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        lines.append(f"mkdir {folder}; mount -t cgroup -o {options} cgroup {folder}")
    return "\n".join(lines)


def _join_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _signal(daemon, signum):
    inner = []
    with suppress(psutil.NoSuchProcess):
        if (
            daemon.process.poll() is None
            and (outer := psutil.Process(daemon.process.pid)).name() == "nsenter"
        ):
            inner = outer.children()
    send(inner, signum)
    if not inner:
        daemon.process.send_signal(signum)
    elif signum in (signal.SIGCONT, signal.SIGKILL):  # nsenter stops when its child does
        daemon.process.send_signal(signal.SIGCONT)


def _kill(daemon):
    def dead():
        _signal(daemon, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            daemon.process.wait(0.5)
        return daemon.process.poll() is not None

    until(dead, "a daemon to die")


def _behind_nsenter(daemon):
    """nsenter forks to enter a box, and passes no signal on."""
    daemon.signal, daemon.kill = partial(_signal, daemon), partial(_kill, daemon)
    return daemon


class _Place:
    """Where commands can run: `enter` is the words that put one there, in the current folder."""

    enter: list
    folder: Path

    def run(self, *words, check=True, env=None, timeout=PATIENCE_S, **keywords):
        result = subprocess.run(
            [*self.enter, *map(str, words)],
            env=clean_environment(**(env or {})),
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **({} if "input" in keywords else {"stdin": subprocess.DEVNULL}),
            **keywords,
        )
        assert not check or result.returncode == 0, (
            f"{words}:\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
        )
        return result

    def start(self, name, *words, env=None):
        """A daemon, which logs to NAME.log in the box's folder and ends with the box."""
        argv = [*self.enter, *map(str, words)]
        daemon = self._daemons[name] = Daemon(argv, clean_environment(**(env or {})), self.folder / name)
        daemon.start()
        return _behind_nsenter(daemon)


class BoxHost(_Place):
    """Another host name and address on the box's network. Every host can look up every other."""

    def __init__(self, box, name, number):
        self.name, self.address, self.folder = name, f"{_SUBNET}.{number}", box.folder
        self.enter = [*box.enter, "nsenter", f"--net=/run/netns/{name}", f"--uts=/run/uts-{name}"]
        self._daemons = box._daemons
        box.run("sh", "-ec", _HOST.format(name=name, number=number, address=self.address))
        with (box.folder / "hosts").open("a") as hosts:
            hosts.write(f"{self.address} {name}\n")


class Box(_Place):
    address = f"{_SUBNET}.1"

    def __init__(self, folder):
        need(
            os.geteuid() == 0 and all(map(shutil.which, ("ip", "nsenter", "catatonit"))),
            "root, iproute2 and catatonit",
        )
        self.folder, self.hosts, self._daemons = folder, {}, {}
        self.enter = ["sh", "-e", str(folder / "enter")]

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} box\n")
        (self.folder / "resolv.conf").write_text("")
        hierarchies = _own_cgroups()
        cgroups = [shlex.quote(str(cgroup)) for cgroup in self._make_cgroups(hierarchies)]
        join = "; ".join(f"echo 0 > {cgroup}/cgroup.procs" for cgroup in cgroups)
        inside = _INSIDE.format(
            mount_cgroups=_cgroup_mounts(hierarchies),
            folder=shlex.quote(str(self.folder)),
            address=self.address,
        )
        self._holder = subprocess.Popen(
            ["sh", "-c", _OUTSIDE.format(join=join, inside=shlex.quote(inside), cgroups=" ".join(cgroups))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self._init = psutil.Process(self._holder.pid).children()[0].children()[0].pid
        namespaces = f"--target {self._init} --net --pid --mount --uts --ipc --cgroup"
        (self.folder / "enter").write_text(f'{join}\nexec nsenter {namespaces} --wdns="$PWD" "$@"\n')
        return self

    def __exit__(self, *_):
        for daemon in self._daemons.values():
            daemon.kill()
        self._holder.communicate()
        assert self._holder.returncode == 0, "The box's cgroups could not be removed"

    @staticmethod
    def _make_cgroups(hierarchies):
        name = f"box-{uuid.uuid4().hex[:8]}"
        for controllers, parent in hierarchies.items():
            (parent / name).mkdir()
            if "cpuset" in controllers.split(","):  # a new one is empty, and takes no process
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (parent / name / setting).write_text((parent / setting).read_text())
            # As usual, all that is in it would weigh as much as one process outside, and starve under load.
            for setting, weight in (("cpu.shares", 4096), ("cpu.weight", 400)):
                if (parent / name / setting).exists():
                    (parent / name / setting).write_text(str(weight))
            yield parent / name

    def host(self, name):
        if name not in self.hosts:
            self.hosts[name] = BoxHost(self, name, len(self.hosts) + 11)
        return self.hosts[name]

    def path(self, inside):
        """Where tests find a file of the box's own, such as one under /run."""
        return Path(f"/proc/{self._init}/root", str(inside).lstrip("/"))

    def processes(self):
        """Everything alive in it, but for those of containers with processes of their own."""
        ours = os.readlink(f"/proc/{self._init}/ns/pid")
        found = []
        for process in psutil.process_iter():
            try:
                inside = os.readlink(f"/proc/{process.pid}/ns/pid") == ours
                if inside and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except (OSError, psutil.Error):
                continue
        return found

    @contextmanager
    def network(self):
        """Sockets, threads and processes that this thread makes meanwhile stay on the box's network."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self._init}/ns/net") as inside:
            _join_network(inside)
            try:
                yield
            finally:
                _join_network(home)


class _BoxConnection:
    def __init__(self, box, connection):
        self.box, self.connection = box, connection

    def call(self, *arguments, **keywords):
        with self.box.network():
            return self.connection.call(*arguments, **keywords)


class BoxCluster(Cluster):
    """In a box. With `listen_host=box.address` it uses TLS, and the box's hosts and pods can reach it.

    A node runs on the box's host of the same name, if there is one.
    """

    def __init__(self, root, box, *arguments, listen_host="127.0.0.1", **keywords):
        super().__init__(root, *arguments, **keywords)
        self.box, self.listen_host = box, listen_host

    def __enter__(self):
        super().__enter__()
        self._connection = _BoxConnection(self.box, self._connection)
        return self

    def start_server(self):
        _behind_nsenter(self.server)
        super().start_server()

    def add_node(self, *arguments, **keywords):
        return _behind_nsenter(super().add_node(*arguments, **keywords))

    def enter(self, host):
        return self.box.hosts.get(host, self.box).enter

    def network_options(self):
        return super().network_options() if self.listen_host == "127.0.0.1" else []
