"""`gang launch` in allocations that the platforms themselves made."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import boto3
import pytest
from support.aws_batch import IMAGE, JOB_QUEUE, BatchStandIn
from support.cluster import GANG, clean_environment, job_processes
from support.launching import Launches
from support.slurm import Slurm
from support.waiting import PATIENCE_S, need, until

PEERS = "import os; from lockstep import Lockstep; Lockstep().barrier(); print(os.environ['GANG_PEERS'])"
FLOW = """
import subprocess, sys
from metaflow import FlowSpec, current, parallel, step

class Launching(FlowSpec):
    @step
    def start(self):
        self.next(self.train, num_parallel=2)

    @parallel
    @step
    def train(self):
        node = str(current.parallel.node_index)
        script = f"import gangrun; assert (gangrun.info().rank, gangrun.info().world_size) == ({node}, 2)"
        subprocess.run([GANG, "launch", "--interface", "lo", "python", "-c", script], check=True)
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass

Launching()
""".replace("GANG", repr(GANG))


@pytest.fixture
def launches(tmp_path):
    with Launches(tmp_path) as launches:
        yield launches


def addresses(output):
    return [re.findall(r"([\d.]+):", peers) for peers in re.findall(r"\[rank \d\] (\d.*)", output)]


def test_under_srun_and_from_one_batch_script_to_the_next(box, launches):
    slurm, project = Slurm(box, nodes=3), launches.project
    env = {"GANG_TOKEN": "open sesame", "TMPDIR": str(launches.temporary)}

    step = box.run("srun", "-w", "sl[2-3]", GANG, "launch", "python", "-c", PEERS, env=env, cwd=project)
    assert addresses(step.stdout) == [[box.hosts["sl2"].address, box.hosts["sl3"].address]] * 2
    crowded = box.run("srun", "-N1", "-n2", GANG, "launch", "true", env=env, check=False)
    assert "--ntasks-per-node=1" in crowded.stderr

    def submit(name):
        command = f"srun {GANG} launch --data data counting.py finish; echo status $?"
        options = ("--parsable", "-N2", "--time=60", "--signal=URG@300", "-o", name)
        job = slurm.run("sbatch", *options, "--wrap", command, env=env, cwd=project)
        return job.strip(), lambda: (project / name).read_text() if (project / name).exists() else ""

    job, output = submit("first.log")
    until(lambda: output().count("is under way") == 2, output)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    until(lambda: "status" in output(), output)
    first, second = re.findall(r"stopped at step (\d+)", output())
    assert (first, "status 151" in output()) == (second, True)

    (project / "finish").touch()
    job, output = submit("second.log")
    until(lambda: "status" in output(), output)
    assert (output().count(f"from step {int(first) + 1},"), "status 0" in output()) == (2, True)
    assert job_processes(launches.root) == []


def test_in_a_multi_node_job_of_the_aws_batch_stand_in(box, launches, monkeypatch):
    variables = {"GANG_TOKEN": "open sesame", "PYTHONPATH": str(launches.project)}
    container = {
        "image": IMAGE,
        "command": ["gang", "launch", "python", "-c", PEERS],
        "resourceRequirements": [{"type": "VCPU", "value": "1"}, {"type": "MEMORY", "value": "1024"}],
        "environment": [{"name": name, "value": value} for name, value in variables.items()],
    }
    nodes = {
        "numNodes": 2,
        "mainNode": 0,
        "nodeRangeProperties": [{"targetNodes": "0:", "container": container}],
    }
    with BatchStandIn(box, instances=2) as aws, box.network():
        for name, value in aws.variables.items():
            monkeypatch.setenv(name, value)
        batch = boto3.Session().client("batch")
        made = batch.register_job_definition(jobDefinitionName="own", type="multinode", nodeProperties=nodes)
        submitted = batch.submit_job(
            jobName="own", jobQueue=JOB_QUEUE, jobDefinition=made["jobDefinitionArn"]
        )
        job = aws.jobs[submitted["jobId"]]
        until(lambda: job.nodes and all(node.container for node in job.nodes), "the job to end")

    assert [node.container for node in job.nodes] == [{"exitCode": 0}] * 2, job.nodes[0].daemon.log
    assert addresses(job.nodes[0].daemon.log) == [[node.host.address for node in job.nodes]] * 2


@pytest.mark.slow
def test_in_a_parallel_step_of_metaflow(launches):
    need(find_spec("metaflow"), "Metaflow")
    env = clean_environment(
        GANG_TOKEN="open sesame",
        GANG_PORT=str(launches.port),
        GANG_JOIN_TIMEOUT=f"{PATIENCE_S // 2}s",
        PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin",  # Metaflow starts its workers with `python`.
        TMPDIR=str(launches.temporary),
        METAFLOW_USER="tester",
        METAFLOW_HOME=str(launches.root / "no-settings"),
    )
    words = [sys.executable, launches.write("flow.py", FLOW), "--no-pylint", "run"]
    run = subprocess.run(
        words, cwd=launches.project, env=env, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "2 ranks on node-0, node-1" in run.stdout + run.stderr
