"""Training depends on neither the server nor the agent."""

import os
import subprocess

import pytest
from support.files import matching
from support.waiting import need, until

# Its own file shows how far it has got while nobody is there to take its logs.
NUMBERS = """
    import os, sys, time, gangrun, lockstep
    me, gang, step = gangrun.info(), lockstep.Lockstep(), 0
    while not gang.barrier(os.path.exists(f"{sys.argv[1]}/finish")):
        print(step)
        gangrun.should_stop()
        if step % 10 == 0:
            with gangrun.checkpoint(step) as folder:
                (folder / str(me.rank)).write_bytes(os.urandom(50_000))
        if me.rank == 0:
            os.truncate(f"{sys.argv[1]}/progress", step)
        step += 1
        time.sleep(0.01)
    print("finished after", step)
"""


class Numbers:
    def __init__(self, cluster, *options):
        self.cluster, self._progress = cluster, cluster.root / "progress"
        self._progress.touch()
        cluster.copy_lockstep()
        self.job = cluster.submit("-N", 2, *options, cluster.write("numbers_.py", NUMBERS), cluster.root)
        self.advance()

    @property
    def step(self):
        return self._progress.stat().st_size

    def advance(self):
        """Far enough for several checkpoints, more than may be pending."""
        goal = self.step + 60
        until(lambda: self.step >= goal, "training to go on")

    def wait_for_new_checkpoint(self):
        step = self.step
        self.cluster.wait_for_job(
            self.job,
            lambda view: any(saved["step"] > step for saved in view["checkpoints"]),
            "a new checkpoint",
        )

    def finish(self):
        (self.cluster.root / "finish").touch()

    def check_nothing_was_lost(self):
        assert len(self.cluster.wait_for_end(self.job)["attempts"]) == 1
        for rank in (0, 1):
            *numbers, last = self.cluster.texts(self.job, rank=rank)
            assert last == f"finished after {len(numbers)}"
            assert numbers == [str(step) for step in range(len(numbers))]


def test_training_goes_on_while_the_server_is_dead_and_no_line_is_lost_or_doubled(cluster):
    cluster.add_nodes(2)
    numbers = Numbers(cluster)

    cluster.server.kill()
    numbers.advance()
    cluster.start_server()

    numbers.wait_for_new_checkpoint()
    numbers.finish()
    numbers.check_nothing_was_lost()


@pytest.mark.slow
def test_a_restarted_agent_adopts_its_ranks_and_keeps_their_gpus_booked(cluster):
    node, _ = cluster.add_nodes(2, "--gpus", "0")
    numbers = Numbers(cluster, "--gpus", 1)
    rival = cluster.submit("--gpus", 1, "true")

    node.kill()
    numbers.advance()
    node.start()

    numbers.wait_for_new_checkpoint()
    assert cluster.job(rival)["attempts"] == []
    numbers.finish()
    numbers.check_nothing_was_lost()
    cluster.wait_for_end(rival)


@pytest.mark.slow
def test_a_job_that_ends_while_server_and_agents_are_all_dead_still_succeeds(cluster):
    nodes = cluster.add_nodes(2)
    numbers = Numbers(cluster)

    for daemon in (cluster.server, *nodes):
        daemon.kill()
    numbers.finish()
    until(lambda: not any(node.job_processes() for node in nodes), "the ranks and supervisors to exit")
    for node in nodes:
        node.start()
    cluster.start_server()

    numbers.check_nothing_was_lost()


def test_an_agent_killed_while_preparing_costs_no_retry(cluster):
    (node,) = cluster.add_nodes(1)
    setup = "test $GANG_ATTEMPT = 2 || { touch $GANG_OUTPUT_DIR/began; sleep 600; }"
    job = cluster.submit("--retries", 0, "--setup", setup, "true")
    until(lambda: matching(node.data, "jobs/*/output/began"), "the set-up to begin")

    node.kill()
    node.start()

    assert "restarted" in cluster.wait_for_end(job)["attempts"][0]["reason"]
    until(lambda: not node.job_processes(), "the first set-up to be ended")


@pytest.fixture
def small_disk(tmp_path):
    need(os.geteuid() == 0, "root, to mount a small disk")
    mounted = []

    def mount(folder):
        folder.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
        mounted.append(folder)
        return folder / "ballast"

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(ballast):
    with pytest.raises(OSError, match="No space"), ballast.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.hosts
def test_a_node_with_a_full_disk_is_quarantined_and_its_job_loses_no_line(small_disk, cluster):
    ballast = small_disk(cluster.root / "n1")
    cluster.add_nodes(1, "--health-interval", "0.2s")
    gate = cluster.root / "gate"
    wait = f"until test -e {gate}-$1; do sleep 0.05; done"
    script = f"w() {{ {wait}; }}; echo up; w 1; seq 5000; touch {gate}-printed; w 2"
    job = cluster.submit("sh", "-c", script)
    cluster.wait_for_lines(job, "up")

    fill(ballast)
    assert "disk is full" in cluster.wait_for_node("n1", "quarantined")["reason"]
    gate.with_name("gate-1").touch()
    until(gate.with_name("gate-printed").exists, "the job to print")
    ballast.unlink()
    gate.with_name("gate-2").touch()

    cluster.wait_for_end(job)
    assert cluster.texts(job) == ["up", *map(str, range(1, 5001))]
    cluster.wait_for_node("n1")


@pytest.mark.hosts
def test_a_job_that_dies_of_a_full_disk_still_says_so(small_disk, cluster):
    small_disk(cluster.root / "n1")
    cluster.add_nodes(1)

    job = cluster.submit(
        "--retries", 0, "sh", "-c", "cat /dev/zero > $GANG_RUN_DIR/big; seq 5000; cp $0 copy", "/bin/sh"
    )

    assert "No space left" in cluster.wait_for_end(job, "failed")["cause"]["message"]
    assert "5000" in cluster.texts(job)


@pytest.mark.hosts
def test_a_full_checkpoint_store_draws_a_warning_and_spoils_no_checkpoint(small_disk, cluster):
    ballast = small_disk(cluster.root / "store")
    cluster.add_nodes(2)
    numbers = Numbers(cluster, "--checkpoint-store", ballast.parent)
    numbers.wait_for_new_checkpoint()

    def warned():
        fill(ballast)  # deleting an old checkpoint may have made room
        return "No space left" in (result := cluster.gang("logs", numbers.job)).stdout + result.stderr

    until(warned, "a warning")
    numbers.advance()
    cluster.gang("run", "--resume-from", numbers.job, "true")
    ballast.unlink()

    numbers.wait_for_new_checkpoint()
    numbers.finish()
    numbers.check_nothing_was_lost()
