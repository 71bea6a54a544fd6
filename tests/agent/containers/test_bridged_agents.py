"""Agents in containers on two hosts, each behind a bridge that the other cannot reach."""

import pytest
from support import images
from support.box import Box, BoxCluster

pytestmark = pytest.mark.hosts
PORTS = "29400-29409"
# Podman prefers netavark where it is installed, which would keep the networks outside the box.
PODMAN = ("podman", "--network-backend=cni")
RING = """
    import socket, time, gangrun
    me = gangrun.info()
    (own, port), after = (me.peers[n % 4].split(":") for n in (me.rank, me.rank + 1))
    with socket.create_server(("", int(port))) as listener:
        while (link := socket.socket()).connect_ex((after[0], int(after[1]))):
            time.sleep(0.05)
        link.sendall(str(me.rank).encode())
        print(me.rank, "at", own, "heard", listener.accept()[0].recv(1).decode())
"""


class Bridged(BoxCluster):
    def enter(self, host):
        if host not in self.box.hosts:
            return self.box.enter
        folders = [*(f"{path}:{path}:ro" for path in images.python_folders()), f"{self.root}:{self.root}"]
        options = ["--rm", "--replace", f"--name={host}", "--env=GANG_*", f"--publish={PORTS}:{PORTS}"]
        options += ["--network", host, *(f"--volume={folder}" for folder in folders)]
        return [*self.box.hosts[host].enter, *PODMAN, "run", *options, images.WITH_PYTHON]


def test_bridged_agents_form_a_gang_through_the_addresses_that_they_advertise(tmp_path):
    with Box(tmp_path / "box") as box, Bridged(tmp_path / "cluster", box, listen_host=box.address) as cluster:
        images.import_usual(box, PODMAN)
        box.run("mount", "-t", "tmpfs", "tmpfs", "/etc/cni/net.d")
        hosts = [box.host(name) for name in ("left", "right")]
        for host in hosts:
            box.run(*PODMAN, "network", "create", "--disable-dns", host.name)
            cluster.add_node(host.name, "--advertise", host.address, "--ports", PORTS, wait=False)

        job = cluster.submit("-N", 2, "--procs", 2, "--retries", 0, cluster.write("ring.py", RING))
        nodes = cluster.wait_for_end(job)["attempts"][0]["nodes"]
        addresses = [box.hosts[node].address for node in nodes for _ in range(2)]
        assert sorted(cluster.texts(job)) == [f"{n} at {addresses[n]} heard {(n - 1) % 4}" for n in range(4)]
        assert "Gloo and NCCL" in cluster.gang("logs", job).stderr
