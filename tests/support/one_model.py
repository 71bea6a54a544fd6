"""Checks that suit any framework, on scripts that end by printing their shard and their model's norm."""

import re
import subprocess
import textwrap

import pytest

from support.cluster import clean_environment, job_processes

_RESULT = r"shard (\d+): (\d+) rows, accuracy (\S+), norm (\S+)"
# Steps for ever. While its peers wait in a collective, the last rank raises, and next time the first.
_FAIL_THEN_RUN_ON = """
import gangrun, itertools, time
me = gangrun.info()
for number in itertools.count():
    if number == 3 and me.attempt == 1 and me.rank == me.world_size - 1:
        raise ValueError("a bad batch")
    if number == 3 and me.attempt == 2 and me.rank == 0:
        raise KeyError("a bad name")
    step()
    if number == 3:
        print("stepping", flush=True)
    time.sleep(0.01)
"""


def results(cluster, job):
    """Rows, accuracy and norm by rank. Each rank's log must hold the shard of its own number."""
    found = {}
    for line in cluster.lines(job):
        if match := re.fullmatch(_RESULT, line["text"]):
            assert int(match[1]) == line["rank"]
            found[line["rank"]] = int(match[2]), float(match[3]), float(match[4])
    return [found[rank] for rank in range(len(found))]


def alone(cluster, python, script):
    """The same from one plain process, on a host with no route out."""
    argv = [*cluster.enter("server"), python, cluster.project / script]
    done = subprocess.run(argv, env=clean_environment(), capture_output=True, text=True, check=False)
    match = re.search(_RESULT, done.stdout)
    assert match, done.stderr
    return int(match[2]), float(match[3]), float(match[4])


def assert_one_model(ranks, whole):
    """The ranks divided the rows among them, and each has the model that one process makes of them all."""
    assert len(ranks) > 1
    assert sum(rows for rows, _, _ in ranks) == whole[0]
    assert whole[1] > 0.9
    assert [norm for _, _, norm in ranks] == pytest.approx([whole[2]] * len(ranks), rel=1e-5)


def assert_failure_is_named_and_stop_is_prompt(cluster, prelude, *options):
    """`prelude` joins the gang, and defines `step()` as a collective. It may end by opening a block."""
    prelude = textwrap.dedent(prelude)
    cluster.write("steps.py", prelude + textwrap.indent(_FAIL_THEN_RUN_ON, " " * prelude.endswith(":\n")))
    job = cluster.submit("-N", 2, "--grace", "10m", *options, "steps.py")
    cluster.wait_for_lines(job, "^stepping$", 2, attempt=3)

    first, second, _ = cluster.job(job)["attempts"]
    verdicts = [(past["cause"]["node"], past["cause"]["message"]) for past in (first, second)]
    expected = [
        (first["nodes"][1], "ValueError: a bad batch"),
        (second["nodes"][0], "KeyError: 'a bad name'"),
    ]
    assert verdicts == expected, cluster.describe(job)
    assert [past["cause"]["also_failed"] for past in (first, second)] == [[], []], cluster.describe(job)
    cluster.gang("cancel", job)
    cluster.wait_for_end(job, "cancelled")  # long before the grace period is over
    assert job_processes(cluster.root) == []
