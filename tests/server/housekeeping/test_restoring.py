"""A backup is restored under jobs that went on after it was made."""

import shutil

import pytest
from support.files import matching, read_each
from support.waiting import until

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, pathlib, sys, time, gangrun
    gates = pathlib.Path(sys.argv[1])
    saved = gangrun.last_checkpoint()
    assert saved is None or (saved.path / "step").read_text() == str(saved.step)
    print("from", saved and saved.step)
    for step in range(saved.step + 1 if saved else 1, 13):
        with gangrun.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
        while (gates / f"wait-{step}").exists():
            if (gates / "crash").exists():
                (gates / "crash").unlink()
                os._exit(1)
            time.sleep(0.02)
"""


def start(cluster, store, *waits, options=()):
    for step in waits:
        (cluster.root / f"wait-{step}").touch()
    script = cluster.write("train.py", SCRIPT)
    return cluster.submit("--checkpoint-store", store, *options, script, cluster.root)


def wait_for_step(cluster, job, step):
    cluster.wait_for_job(job, lambda view: steps(view)[-1:] == [step], f"the checkpoint at step {step}")


def steps(view):
    return [saved["step"] for saved in view["checkpoints"]]


def stored_steps(store):
    return sorted(int(step) for _, step in read_each(matching(store, "job-*/*/rank-0/step")))


def back_up(cluster):
    cluster.gang("backup", cluster.root / "backup", "--data", cluster.server.data)


def restore(cluster):
    cluster.server.kill()
    shutil.rmtree(cluster.server.data)
    cluster.gang("restore", cluster.root / "backup", "--data", cluster.server.data)
    cluster.start_server()


def wait_for_manifest(store, name):
    until(lambda: matching(store, f"job-*/{name}/manifest.json"), f"the manifest of {name}")


def test_a_job_that_restarted_and_ended_after_the_backup_resumes_from_its_final_checkpoint(cluster):
    cluster.add_nodes(1)
    store = cluster.root / "store"
    job = start(cluster, store, 3)
    wait_for_step(cluster, job, 3)
    back_up(cluster)
    (cluster.root / "crash").touch()
    cluster.wait_for_end(job)
    wait_for_manifest(store, "2-9")

    restore(cluster)

    view = cluster.wait_for_end(job)
    assert steps(view) == [10, 11, 12]
    assert view["attempts"][-1]["resumed_step"] == 12
    assert stored_steps(store) == [10, 11, 12]
    assert "Found 3 checkpoints in the store, up to step 12" in cluster.gang("show", job).stdout


def test_an_attempt_that_still_runs_keeps_its_newer_checkpoints_when_it_then_fails(cluster):
    cluster.add_nodes(1)
    store = cluster.root / "store"
    job = start(cluster, store, 2, 9)
    wait_for_step(cluster, job, 2)
    back_up(cluster)
    (cluster.root / "wait-2").unlink()
    wait_for_manifest(store, "1-9")

    restore(cluster)

    wait_for_step(cluster, job, 9)
    (cluster.root / "crash").touch()
    assert [attempt["resumed_step"] for attempt in cluster.wait_for_end(job)["attempts"]] == [None, 9]


def test_a_later_attempt_that_still_runs_is_ended_and_its_number_is_not_used_again(cluster, s3, _s3):
    cluster.add_nodes(1, env=_s3)
    job = start(cluster, s3, 2, 5, 8)
    wait_for_step(cluster, job, 2)
    back_up(cluster)
    for step in (5, 8):
        (cluster.root / "crash").touch()
        wait_for_step(cluster, job, step)

    restore(cluster)

    view = cluster.wait_for_end(job)
    assert [attempt["nodes"] for attempt in view["attempts"]] == [["n1"], [], [], ["n1"]]
    assert view["attempts"][-1]["resumed_step"] >= 7  # The last manifest may still have been on its way.
    assert "its record is lost" in cluster.gang("show", job).stdout
    assert cluster.get(f"/v1/jobs/{job}/ranks", attempt=2) == []


def test_checkpoints_that_cannot_be_shown_to_be_whole_are_kept(cluster):
    cluster.add_nodes(1)
    store = cluster.root / "store"
    job = start(cluster, store, 3, options=("--keep-checkpoints", 1))
    wait_for_step(cluster, job, 3)
    back_up(cluster)
    (cluster.root / "wait-3").unlink()
    cluster.wait_for_end(job)
    until(lambda: stored_steps(store) == [12], "old checkpoints to be pruned")
    (manifest,) = matching(store, "job-*/1-12/manifest.json")
    manifest.unlink()

    restore(cluster)

    cluster.wait_for_end(job)
    until(lambda: stored_steps(store) == [12, 12], "the new attempt's checkpoints to be pruned")
    assert "cannot be shown to be whole" in cluster.gang("logs", job).stderr


def test_a_restore_leaves_newer_files_alone_and_uses_the_checkpoints_that_are_copied_in(cluster):
    cluster.add_nodes(1)
    data, lost = cluster.server.data, cluster.root / "lost"
    job = start(cluster, "server", 3)
    wait_for_step(cluster, job, 3)
    back_up(cluster)
    (cluster.root / "wait-3").unlink()
    cluster.wait_for_end(job)
    wait_for_manifest(data / "checkpoints", "1-12")
    cluster.server.kill()
    for path in data.glob("state.db*"):
        path.unlink()

    data.rename(lost)
    for target in (("--data", lost), ("--data", cluster.root / "other", "--blobs", lost)):
        refused = cluster.gang("restore", cluster.root / "backup", *target, check=False)
        assert "copy checkpoints/" in refused.stderr
    cluster.gang("restore", cluster.root / "backup", "--data", data)
    shutil.copytree(lost / "checkpoints", data / "checkpoints", dirs_exist_ok=True)
    cluster.start_server()

    assert cluster.wait_for_end(job)["attempts"][-1]["resumed_step"] == 12


def test_a_job_that_waited_at_the_backup_runs_again_on_a_node_that_has_run_it(cluster):
    cluster.add_nodes(1)
    job = cluster.submit("--hold", "sh", "-c", f"echo ran >> {cluster.root}/runs")
    back_up(cluster)
    cluster.gang("release", job)
    cluster.wait_for_end(job)

    restore(cluster)

    cluster.gang("release", job)
    cluster.wait_for_end(job)
    assert (cluster.root / "runs").read_text() == "ran\nran\n"
