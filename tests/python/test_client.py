"""`gangrun.Client`."""

from datetime import timedelta

import pytest

import gangrun
from gangrun.client.job_options import KEYS
from gangrun.sdk.options import Options


@pytest.fixture
def client(trio, monkeypatch):
    monkeypatch.setenv("GANG_HOME", trio.env["GANG_HOME"])
    monkeypatch.chdir(trio.project)
    return gangrun.Client(trio.url, trio.token)


def test_a_command_is_run_steered_pulled_and_rerun(client, tmp_path):
    script = "echo $WORD > word.txt; echo said $WORD"
    job = client.run(
        ["sh", "-c", script], name="talk", hold=True, time=timedelta(hours=1), env={"WORD": "one"}
    )
    job.set_priority(7)

    assert job.state == "queued"
    assert "held" in job.why().reason
    assert (job.show().priority, job.show().spec.time_s) == (7, 3600)
    assert [found.id for found in client.jobs(name="ta*", state="queued")] == [job.id]
    job.resume()
    assert job.wait() == "succeeded"
    assert "[rank 0] said one\n" in job.logs()
    assert (job.pull(tmp_path / "out") / "word.txt").read_text() == "one\n"
    again = job.rerun(env={"WORD": "two"})
    assert again.result() is None
    assert again.logs(rank=0) == "said two\n"
    assert client.usage(last="1h")


def test_an_array_gives_a_job_for_each_index(client):
    jobs = client.run_array(range(3, 5), "sleep 100", hold=True)

    jobs[0].cancel()

    assert [(job.id.partition(".")[2], job.state) for job in jobs] == [("3", "cancelled"), ("4", "queued")]


def test_nodes_and_policy_are_managed(client, tmp_path):
    client.drain_node("n2", reason="new fans")
    try:
        assert [node.name for node in client.nodes() if node.reason == "new fans"] == ["n2"]
    finally:
        client.resume_node("n2")
    client.set_policy("queues.default.max_nodes", 2)
    try:
        assert client.queues()[0].policy.max_nodes == 2
    finally:
        (tmp_path / "policy.toml").write_text('scheduling = "default"')
        client.apply_policy(tmp_path / "policy.toml")
    assert client.policy().queues == {}
    with pytest.raises(gangrun.GangError, match="no job"):
        client.job(999_999)


def test_every_option_of_gang_run_has_a_typed_keyword():
    keywords = {keyword.replace("_", "-") for keyword in Options.__annotations__}

    assert keywords - {"file"} == set(KEYS) - {"command", "array", "detach"}
