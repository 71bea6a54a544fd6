"""What is left out of results, and how it is named."""

import pytest
from agent.results.test_attempts import deliver, pulled
from server.db.sample import entry
from support.files import matching
from support.waiting import until

from gangrun.agent.results.select_files import LocalFile, choose, summarize
from gangrun.model.errors import InvalidError
from gangrun.transport import blob_client


def test_excluded_files_are_named_and_ignored_outputs_still_come_back(trio):
    trio.write(".gitignore", "*.pt\n")
    script = "mkdir data; touch data/a x.tmp keep.tmp model.pt $GANG_OUTPUT_DIR/y.tmp"
    patterns = [word for one in ("data/", "*.tmp", "!keep.tmp") for word in ("--exclude-results", one)]
    job = trio.wait_for_end(trio.submit(*patterns, "sh", "-c", script))["id"]

    assert sorted(pulled(trio, job)) == ["keep.tmp", "model.pt", "y.tmp"]
    assert "data/, x.tmp: excluded" in trio.gang("pull", job).stdout
    assert "data/, x.tmp: excluded" in trio.describe(job)
    assert "Warning" not in trio.gang("show", job).stdout
    until(lambda: not list(trio.root.glob(f"n?/jobs/{job}-*")), "the node to delete the job's folder")


@pytest.mark.slow
def test_over_the_limit_the_model_is_kept_and_the_data_set_is_named(trio):
    script = """
        mkdir data; for n in $(seq 300); do head -c 10000 /dev/zero > data/$n; done
        truncate -s 500K model.pt; echo 1 > $GANG_OUTPUT_DIR/score
    """
    job = trio.wait_for_end(trio.submit("--max-results", "1M", "sh", "-c", script))["id"]

    assert sorted(pulled(trio, job)) == ["model.pt", "score"]
    assert "data/ (2.9 MiB): over the limit" in trio.gang("pull", job).stdout
    assert "stay on this node" in trio.describe(job)
    [warning] = [line for line in trio.gang("show", job).stdout.splitlines() if line.startswith("Warning")]
    assert "data/ (2.9 MiB): over the limit" in warning
    assert len(list(trio.root.glob(f"n?/jobs/{job}-*/work/data/*"))) == 300


def test_the_output_folder_comes_first_and_then_the_smallest():
    def file(part, path, size):
        return LocalFile(part, path.encode(), size, 0, 0, False, None)

    files = [
        file("work", "runs/huge", 900),
        file("work", "runs/log", 5),
        file("work", "middle", 40),
        file("work", "small", 10),
        file("output", "model", 70),
    ]

    kept = choose(files, lambda one: one.size, 100, 100)
    assert {one.name for one in kept} == {"model", "small", "runs/log"}
    assert summarize("limit", [one for one in files if one not in kept], kept, []).paths == [
        "runs/huge",
        "middle",
    ]
    assert {one.name for one in choose(files, lambda one: one.size, 10_000, 2)} == {"model", "small"}


@pytest.mark.slow
def test_the_server_holds_an_older_agent_to_the_policys_limit_and_keeps_none_of_its_blobs(start_server):
    server = start_server()
    server.admin.call("PUT", "/v1/policy", {"limits": {"results_files": 1}})
    agent = server.agent()
    run = agent.run(max_results_files=10)

    with pytest.raises(InvalidError, match=r"limits\.results_files"):
        deliver(agent, run, a="one", b="two")

    until(lambda: not matching(server.data, "blobs/??/*"), "the blobs to go")
    deliver(agent, run, a="one")
    assert blob_client.find_missing(server.admin, [entry("a", b"one").digest]) == []
