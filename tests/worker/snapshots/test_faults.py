"""A hard loop ends bit for bit as it does undisturbed, whatever happens to it.

FAULTS sets the number of faults for each of DDP and FSDP2, and CHAOS_SEED chooses them.
"""

import os
import random
import re
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import lockstep
from support.cluster import send
from support.environments import python_with

pytestmark = pytest.mark.heavy
RANKS = 3
PHASES = ("data", "forward", "backward", "update", "all-reduce", "snapshot", "checkpoint")


class Faults:
    """Each fault returns when it has ended an attempt."""

    def __init__(self, hosts, job, orders, dice):
        self.hosts, self.job, self.orders, self.dice = hosts, job, orders, dice
        self.attempt, self.names = 0, []

    def wait_for_training(self):
        """Until an attempt after the last disturbed one has taken some steps."""
        amount = self.dice.choice((1, 3, 10))

        def training(view):
            if view["attempt"] <= self.attempt or view["state"] != "running":
                return False
            texts = self.hosts.texts(self.job, attempt=view["attempt"], rank=0)
            return sum(text.startswith("step") for text in texts) >= amount

        for node in self.hosts.get("/v1/nodes"):
            if node["state"] == "quarantined":
                self.hosts.gang("nodes", "resume", node["name"])
        view = self.hosts.wait_for_job(self.job, training, "training")
        self.attempt, self.names = view["attempt"], view["nodes"]

    def _wait_for_restart(self):
        self.hosts.wait_for_job(self.job, lambda view: view["attempt"] > self.attempt, "a restart")

    def _order(self, ranks, phase=None):
        for rank in ranks:
            (self.orders / "draft").write_text(phase or self.dice.choice(PHASES))
            (self.orders / "draft").rename(self.orders / str(rank))

    def _wait_for_orders(self):
        self.hosts.wait_for_job(self.job, lambda _: not any(self.orders.iterdir()), "the kills")
        # A rank may carry out its order only in a later attempt.
        self.attempt = max(int(path.name.split("-")[-1]) for path in self.hosts.root.glob("killed-in-*"))
        self._wait_for_restart()

    def kill_in_a_phase(self):
        self._order(self.dice.sample(range(RANKS), 1))
        self._wait_for_orders()

    def kill_two_ranks(self):
        self._order(self.dice.sample(range(RANKS), 2))
        self._wait_for_orders()

    def kill_again_as_it_resumes(self):
        first, second = self.dice.sample(range(RANKS), 2)
        self._order([second], "restore")
        self._order([first])
        self._wait_for_orders()

    def freeze_a_rank_and_kill_another(self):
        frozen, killed = (self.hosts.nodes[name].job_processes() for name in self.dice.sample(self.names, 2))
        send([process for process in frozen if "hard_training.py" in _words(process)], signal.SIGSTOP)
        send([process for process in killed if "hard_training.py" in _words(process)], signal.SIGKILL)
        self._wait_for_restart()

    def freeze_a_node(self):
        node = self.hosts.nodes[self.dice.choice(self.names)]
        self.hosts.gang("policy", "set", "timeouts.node_lost", "2s")
        node.signal(signal.SIGSTOP)
        send(frozen := node.job_processes(), signal.SIGSTOP)
        self._wait_for_restart()
        self.hosts.gang("policy", "set", "timeouts.node_lost", "60s")
        send(frozen, signal.SIGCONT)
        node.signal(signal.SIGCONT)
        self.hosts.wait_for_job(
            self.job, lambda _: not any(p.is_running() for p in frozen if "hard_training.py" in _words(p))
        )

    def lose_a_node_with_its_memory_and_disk(self):
        node = self.hosts.nodes[self.dice.choice(self.names)]
        self.hosts.destroy(node.name)
        self._wait_for_restart()
        self.hosts.gang("nodes", "rm", node.name)
        node.start()
        self.hosts.wait_for_node(node.name)


def _words(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


KINDS = [fault for name, fault in vars(Faults).items() if name.startswith(("kill", "freeze", "lose"))]


def ending(hosts, job):
    view = hosts.wait_for_end(job)
    texts = hosts.texts(job, attempt=view["attempt"])
    lines = sorted(text for text in texts if " ends after " in text)
    assert len(lines) == RANKS
    return lines


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_through_faults_at_every_phase_the_loop_ends_bit_identical(hosts, parallelism):
    seed, amount = os.environ.get("CHAOS_SEED", "1"), int(os.environ.get("FAULTS", "4"))
    dice = random.Random(f"{seed} {parallelism}")
    # With four faults each, DDP and FSDP2 meet every kind between them.
    kinds = [*KINDS[parallelism == "fsdp" :: 2], Faults.kill_in_a_phase]
    kinds += dice.choices(KINDS, weights=(12, 4, 2, 1, 1, 2), k=max(0, amount - len(kinds)))
    dice.shuffle(kinds)
    hosts.add_nodes(RANKS + 1)
    hosts.gang("policy", "set", "timeouts.node_lost", "60s")
    hosts.copy(Path(lockstep.__file__).with_name("hard_training.py"))
    (orders := hosts.root / "orders").mkdir()
    training = (
        "-N",
        RANKS,
        "--retries",
        1000,
        "--python",
        python_with("torchdata"),
        "hard_training.py",
        parallelism,
    )
    job = hosts.submit(
        *training, "--orders", orders, "--snapshot-every", 1, "--save-every", 16, "--pause", 0.02
    )

    faults = Faults(hosts, job, orders, dice)
    for fault in kinds[:amount]:
        faults.wait_for_training()
        fault(faults)
    faults.wait_for_training()
    (orders / "finish").touch()
    disturbed = ending(hosts, job)
    total = disturbed[0].split()[4]
    origins = Counter(re.findall(r"resuming from the (\w+)", hosts.gang("logs", job).stderr))
    print(f"CHAOS_SEED={seed}: {amount} faults in {total} steps. Resumed from: {dict(origins)}")

    assert disturbed == ending(hosts, hosts.submit(*training, "--steps", total))
    assert origins["snapshot"] >= amount / 2
