"""`gang rm`, and what the policy's retention deletes and spares."""

import os
import time

import pytest
from server.db.sample import checkpoints_of, entry, gang, run_whole_job, save_checkpoint, snapshot_of
from server.harness import until
from support.files import files_under, matching
from support.waiting import until as eventually

from gangrun.model import agent_protocol
from gangrun.model.errors import ConflictError, DeniedError, NotFoundError
from gangrun.storage.checkpoints.s3 import Bucket
from gangrun.transport.connection import Connection

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]


class Kept:
    """Looks behind the server, which would count a question about a blob as wanting it."""

    def __init__(self, server, postgres=None, url=None):
        self.server, self._postgres, self._url = server, postgres, url

    def files(self):
        if self._url:
            bucket = Bucket(self._url, os.environ)
            return [key.removeprefix(bucket.prefix) for page in bucket.pages(bucket.prefix) for key in page]
        data = self.server.data
        return [os.path.relpath(path, data) for path in files_under(data)]

    def has_blob(self, text):
        return any(key.endswith(entry("", text.encode()).digest) for key in self.files())

    def traces_of(self, run):
        found = {key.partition("/")[0] for key in self.files() if run.uid in key}
        if self._url:
            for kind, table, column in (("logs", "log_pieces", "log"), ("metrics", "metric_pieces", "job")):
                if self._postgres.run(
                    f"SELECT 1 FROM {table} WHERE {column} LIKE '%{run.uid}'", self.server.db
                ):
                    found.add(kind)
        return found

    def let_two_days_pass_for_blobs(self):
        if self._url:
            self._postgres.run("UPDATE blobs SET wanted_at = wanted_at - 2 * 86400", self.server.db)
        for path in matching(self.server.data, "blobs/??/*"):
            os.utime(path, (then := time.time() - 2 * 86400, then))


@pytest.fixture(params=["sqlite and a folder", "postgres and s3"])
def kept(request, start_server):
    if request.param.startswith("sqlite"):
        server = start_server()
        yield Kept(server)
    else:
        postgres, s3 = request.getfixturevalue("postgres"), request.getfixturevalue("s3")
        server = start_server("--db", postgres.new_database(), "--blobs", s3)
        yield Kept(server, postgres, s3)
    assert "Traceback" not in server.output.read_text()


def retain(server, **spans):
    server.admin.call("PUT", "/v1/policy", {"retention": {f"{name}_s": span for name, span in spans.items()}})


def test_rm_deletes_all_of_a_job_but_what_others_need(kept):
    server = kept.server
    agent = server.agent()
    gone, other = run_whole_job(agent, "gone"), run_whole_job(agent, "other")
    heir = server.submit(
        queue=agent.name, hold=True, resume_from=gone.job, payload=snapshot_of(server, call="call")
    )
    unsent = snapshot_of(server, unsent="asked after")
    snapshot_of(server, abandoned="abandoned")
    kept.let_two_days_pass_for_blobs()
    assert snapshot_of(server, unsent="asked after") == unsent
    snapshot_of(server, fresh="just uploaded")
    assert kept.traces_of(gone) == {"logs", "metrics", "checkpoints"}

    with pytest.raises(DeniedError):
        Connection(server.url, server.token("bob")["token"]).call("DELETE", f"/v1/jobs/{gone.job}")
    said = gang("rm", gone.job, heir, "404", server=server, check=False)
    for text in (f"Job {gone.job} (gone) is removed", f"`gang cancel {heir}` first", "no job '404'"):
        assert text in said
    with pytest.raises(NotFoundError):
        server.job(gone.job)
    until(lambda: "blobs_deleted" in server.output.read_text())
    assert not any(map(kept.has_blob, ["code gone", "model gone", "abandoned"]))
    assert all(map(kept.has_blob, ["code other", "model other", "common", "call", "just uploaded"]))
    assert server.submit(snapshot=unsent)
    assert kept.traces_of(gone) == {"checkpoints"}
    assert kept.traces_of(other) == {"logs", "metrics", "checkpoints"}
    assert [row["jobs"] for row in server.get("/usage")] == [2]

    server.post(f"/jobs/{heir}/resume")
    run = agent.start_next()
    key = f"job-{gone.job}-{gone.uid}/1-1/rank-0/weights"
    assert (
        agent.connection.call("GET", "/v1/checkpoint-files", params={"key": key}, into=str) == "weights gone"
    )
    save_checkpoint(agent, run, 1, b"its own")
    retain(server, node_caches=1)
    until(lambda: not kept.traces_of(gone))


def test_retention_takes_each_thing_at_its_time_and_only_from_ended_jobs(kept):
    server = kept.server
    agent = server.agent()
    ended = run_whole_job(agent, "ended", agent_protocol.ExitKind.ERROR)
    running = agent.run(snapshot=snapshot_of(server, code="code running"))
    save_checkpoint(agent, running, 1, b"weights running")

    retain(server, logs=0.1, metrics=0.1, checkpoints=3600)
    until(lambda: "metrics" not in kept.traces_of(ended))
    until(lambda: "retention.logs" in gang("logs", ended.job, server=server))
    assert server.printed(ended.job) == server.get(f"/jobs/{ended.job}/metrics") == []
    assert checkpoints_of(server, ended.job) == ["weights ended"]

    kept.let_two_days_pass_for_blobs()
    retain(server, checkpoints=0.1, snapshots=0.1, results=0.1)
    until(
        lambda: (
            kept.traces_of(ended) == {"logs"} and not any(map(kept.has_blob, ["code ended", "model ended"]))
        )
    )
    assert server.get(f"/jobs/{ended.job}/results") == checkpoints_of(server, ended.job) == []
    assert "logs, metrics, checkpoints, snapshots, results" in gang("show", ended.job, server=server)
    for action, body in (("resume", None), ("rerun", {"user": "ada"})):
        with pytest.raises(ConflictError, match="retention"):
            server.post(f"/jobs/{ended.job}/{action}", body)

    retain(server, jobs=0.1)
    until(lambda: not kept.traces_of(ended))
    assert [job["id"] for job in server.get("/jobs")] == [running.job]
    assert checkpoints_of(server, running.job) == ["weights running"]
    assert kept.has_blob("code running")


def test_nodes_trim_their_caches_and_the_jobs_own_store(cluster):
    (node,) = cluster.add_nodes(1)
    cluster.write("requirements.txt", "never-installed; python_version < '3'")
    cluster.write("old.txt", "only the first job has this")
    store = cluster.root / "store"
    first = cluster.start_counting("--checkpoint-store", store, save_every=1)
    cluster.wait_for_job(first, lambda view: view["checkpoints"])
    cluster.finish(first)
    (used,) = (node.data / "environments").iterdir()
    (unused := used.with_name("unused")).mkdir()
    for path in (used / "gangrun-ready", unused, *(node.data / "blobs").iterdir()):
        os.utime(path, (0, 0))

    (cluster.project / "old.txt").unlink()
    running = cluster.start_counting()
    cluster.gang("policy", "set", "retention.node_caches", "1s")
    eventually(lambda: not unused.exists())
    cached = {path.name for path in (node.data / "blobs").glob("[!.]*")}
    code = {entry("", path.read_bytes()).digest for path in cluster.project.iterdir()}
    assert cached == code | {cluster.job(running)["spec"]["snapshot"]}
    assert (used / "bin/python").exists()
    cluster.finish(running)
    eventually(lambda: not used.exists() and not list((node.data / "blobs").glob("[!.]*")))

    assert matching(store, "job-*/*")
    cluster.gang("rm", first)
    eventually(lambda: not matching(store, "job-*/*"))
