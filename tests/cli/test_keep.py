"""`--keep` and `--on`, with real agents."""

import pytest
from support.files import matching
from support.waiting import until

import gangrun

BROKEN = """
import os
open("notes.txt", "w").write(f"written on {os.environ['GANG_NODE_NAME']}")
import gangrun, time
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.02)
print(undefined)
"""


def fail(cluster, *options):
    """A job with a typo, on the whole of its nodes, and a second job that waits for those nodes."""
    go, size = cluster.root / f"go-{len(cluster.get('/v1/jobs'))}", ("-N", len(cluster.nodes), "--cpus", 4)
    job = cluster.submit(*size, "--keep", "1h", "-e", f"GO={go}", *options, cluster.write("train.py", BROKEN))
    waiting = cluster.submit(*size, "true")
    for node in cluster.nodes.values():
        until(lambda node=node: matching(node.data, f"jobs/{job}-*/work/notes.txt"), "the notes")
    go.touch()
    return cluster.wait_for_end(job, "failed"), waiting


def folders(cluster, job):
    return [path for node in cluster.nodes.values() for path in node.data.glob(f"jobs/{job}-*")]


@pytest.mark.slow
def test_a_failed_job_is_inspected_and_fixed_ahead_of_the_queue(trio):
    failed, waiting = fail(trio)
    job = failed["id"]
    assert f"`gang run --on {job} COMMAND`" in trio.gang("show", job).stdout
    script = "cat notes.txt; echo , rank $RANK of $WORLD_SIZE"
    seen = trio.gang("exec", job, "--rank", 2, "--", "sh", "-c", script).stdout
    assert seen == f"written on {failed['nodes'][2]}, rank 2 of 3\n"
    assert f"keeps the nodes of job {job} for" in trio.gang("ps").stdout

    trio.write("train.py", "print(still_undefined)")
    assert "still_undefined" in trio.gang("run", "--on", job, "train.py", check=False).stderr
    trio.write("train.py", "print('fixed')")
    fixed = gangrun.Client(trio.url, token=trio.token)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(trio.project)
        patch.setenv("GANG_HOME", trio.env["GANG_HOME"])
        fixed = fixed.run("train.py", on=job)
    assert trio.wait_for_end(fixed.id)["nodes"] == failed["nodes"]
    assert trio.texts(fixed.id) == ["fixed"] * 3
    assert trio.job(waiting)["attempts"] == []
    until(lambda: not folders(trio, job), "the failed job's folders to be deleted")

    assert "gives back the nodes" in trio.gang("cancel", job).stdout
    trio.wait_for_end(waiting)
    assert "keeps no nodes" in trio.gang("run", "--on", job, "train.py", check=False).stderr


@pytest.mark.slow
def test_kept_nodes_survive_restarts_and_a_resumed_job_takes_them(cluster):
    (node,) = cluster.add_nodes(1)
    failed, waiting = fail(cluster)
    job = failed["id"]
    cluster.gang("exec", job, "--", "sh", "-c", "echo 'print(open(\"notes.txt\").read())' > train.py")

    cluster.server.kill()
    node.kill()
    cluster.start_server()
    node.start()
    cluster.wait_for_node("n1")

    assert cluster.gang("exec", job, "--", "cat", "notes.txt").stdout == "written on n1"
    cluster.gang("resume", job)
    cluster.wait_for_end(job)
    assert cluster.texts(job, attempt=2) == ["written on n1"]
    assert cluster.job(waiting)["attempts"] == []


@pytest.mark.parametrize("broken", ["setup", pytest.param("dependencies", marks=pytest.mark.slow)])
def test_nodes_are_kept_after_a_failed_setup(trio, broken):
    trio.write("requirements.txt" if broken == "dependencies" else "notes.txt", "not a requirement")
    result = trio.gang("run", "-N", 2, "--keep", "1h", "--setup", "false", "no-such-program", check=False)
    job = trio.get("/v1/jobs", state=["failed"])[0]["id"]
    assert f"`gang cancel {job}` gives them back" in result.stderr
    assert ".txt" in trio.gang("exec", job, "--", "ls").stdout
