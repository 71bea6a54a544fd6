"""`--state` is copied as it is written, and a half-written file never replaces a whole one."""

import pytest
from support.files import matching
from support.waiting import until

pytestmark = pytest.mark.slow
STATE = ("--state", "ckpt", "--resume-args", "--resume")


@pytest.mark.parametrize("store", ["server", "folder"])
def test_state_outlives_its_node_and_old_copies_are_deleted(cluster, script, tmp_path, store):
    cluster.add_nodes(3)
    body = """
        for step in range(1, 5) if (ATTEMPT, RANK) == (1, 0) else ():
            write(f"ckpt/step-{step}", f"step {step}")
            Path(f"ckpt/step-{step - 1}").unlink(missing_ok=True)
            wait_for(f"stored {step}")
        time.sleep(600 * (ATTEMPT == 1))
    """
    root = cluster.server.data if store == "server" else tmp_path / "store"
    job = script(cluster, body, "-N", 2, *STATE, "--checkpoint-store", store if store == "server" else root)
    for step in range(1, 5):
        job.wait_until_stored(f"step {step}", root)
        job.tell(f"stored {step}")

    def copies():
        return sorted(path.name for path in matching(root, f"**/job-{job.id}-*/state/**/step-*"))

    until(lambda: copies() == ["step-3", "step-4"], "the older copies to be deleted")
    job.lose_node(0)
    job.end()

    assert job.began(2) == [({"ckpt/step-4": "step 4"}, ["--resume"])] * 2
    assert "no checkpoint" not in job.warnings()
    assert job.pulled() == {"ckpt/step-4": "step 4"}
    cluster.gang("rm", job.id)
    until(lambda: not copies(), "the state to be deleted with the job")


WHOLE = "whole " * 1000
HALF_SAVES = {
    "over the same name": 'f = open("ckpt/model", "w"); f.write("half " * 100); f.flush()',
    "open for a while": 'f = open("ckpt/model", "w"); f.write("half " * 9000); f.flush(); time.sleep(1.5)',
    "before its rename": 'Path("ckpt/model.tmp").write_bytes(b"PK\\3\\4 half")',
    "after its partner": 'write("ckpt/model", "newer " * 1000); open("ckpt/optimizer", "w")',
    "before its partner": 'write("ckpt/model", "newer " * 1000)',
    "in a new folder": 'os.remove("ckpt/step-1/a"); write("ckpt/step-2/a", "a")',
    "in an empty folder": 'os.mkdir("ckpt/step-2")',
}


@pytest.mark.parametrize("half_save", HALF_SAVES)
def test_a_rank_that_is_killed_in_a_save_leaves_the_last_whole_one(trio, script, half_save):
    body = f"""
        if (ATTEMPT, RANK) == (1, 0):
            for name in "step-1/a", "step-1/b", "model", "optimizer":
                write(f"ckpt/{{name}}", {WHOLE!r} + name)
                time.sleep(0.02)
            log = open("ckpt/train.log", "w")
            wait_for("stored")
            {HALF_SAVES[half_save]}
            die()
        time.sleep(600 * (ATTEMPT == 1))
        assert not Path("ckpt/step-2").exists()
    """
    job = script(trio, body, "-N", 2, *STATE)
    job.wait_until_stored(f"{WHOLE}optimizer")
    job.tell("stored")
    job.end()

    whole = {f"ckpt/{name}": WHOLE[:20] for name in ("step-1/a", "step-1/b", "model", "optimizer")}
    assert job.files(2) == [whole | {"ckpt/train.log": ""}] * 2


def test_a_save_at_the_last_moment_counts_as_progress_but_not_for_ever(trio, script):
    job = script(trio, 'write("ckpt", f"at {ATTEMPT:3}"); ATTEMPT < 5 and die()', *STATE, "--retries", 1)
    job.end()
    assert job.began(5) == [({"ckpt": "at   4"}, ["--resume"])]

    same = script(
        trio, 'write("ckpt/a", "same"); write("ckpt/a.log", str(ATTEMPT)); die()', *STATE, "--retries", 1
    )
    assert len(same.end("failed")["attempts"]) == 2

    endless = script(trio, 'write("ckpt", f"at {ATTEMPT:3}"); raise KeyError', *STATE)
    assert 20 < len(endless.end("failed")["attempts"]) < 25


def test_a_wrong_path_is_named_and_resume_args_are_not_used(trio, script):
    job = script(trio, 'write("checkpoint", "saved"); ATTEMPT == 1 and die()', *STATE)
    job.end()
    assert job.began(2) == [({"checkpoint": "saved"}, [])]
    assert "Attempt 1 saved nothing in --state ckpt" in job.warnings()


def test_the_save_made_at_a_stop_reaches_more_nodes_and_a_job_that_resumes_from_it(trio, script):
    trio.write("ckpt/seed", "in the code")
    body = """
        def save(*_):
            write("ckpt/model", "at the stop"); write("other", "no state"); os.remove("ckpt/seed")
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        tell("ready")
        time.sleep(600)
    """
    first = script(trio, body, *STATE)
    first.wait_for("ready")
    trio.gang("cancel", first.id)
    first.end("cancelled")

    body = 'ATTEMPT == 1 and (wait_for("removed"), die())'
    second = script(trio, body, "-N", 3, "--resume-from", first.id, "--resume-args", "--resume")
    assert second.began(1) == [({"ckpt/model": "at the stop"}, ["--resume"])] * 3
    until(lambda: matching(trio.server.data, f"**/job-{second.id}-*/state/**/model"), "its own copy")
    trio.gang("rm", first.id)
    second.tell("removed")
    second.end()
    assert second.began(2) == second.began(1)
    assert second.pulled() == {"ckpt/model": "at the stop"}


def test_a_node_that_comes_back_loses_what_the_job_went_on_without(cluster, script):
    cluster.add_nodes(2)
    cluster.write("config", "as submitted")
    body = """
        write(f"ckpt/of-{ATTEMPT}", f"attempt {ATTEMPT}")
        if ATTEMPT == 1:
            wait_for("stored")
            write("config", "changed"); write("other", "stale")
            held = open("ckpt/of-9", "w")
        tell(f"wrote {ATTEMPT}")
        time.sleep(600 * (ATTEMPT < 3))
    """
    job = script(cluster, body, *STATE)
    job.wait_until_stored("attempt 1")
    job.tell("stored")
    job.wait_for("wrote 1")
    (first := job.node(0)).crash()
    cluster.wait_for_node(first.name, "silent")
    cluster.gang("nodes", "rm", first.name)
    job.wait_for("wrote 2")
    first.start()
    cluster.wait_for_node(first.name)
    cluster.gang("nodes", "drain", job.node(0).name, "--now")
    job.end()

    assert job.node(0) is first
    assert job.files(3) == [{"ckpt/of-1": "attempt 1", "ckpt/of-2": "attempt 2", "config": "as submitted"}]


def test_copying_goes_on_after_the_agent_and_the_server_restart(cluster, script):
    cluster.add_nodes(2)
    body = """
        if ATTEMPT == 1:
            write("ckpt/a", "first"); wait_for("both down")
            write("ckpt/b", "second"); tell("wrote"); time.sleep(600)
    """
    job = script(cluster, body, *STATE)
    job.wait_until_stored("first")
    saved_at = cluster.job(job.id)["state_saved_at"]
    (node := job.node(0)).kill()
    cluster.server.kill()
    job.tell("both down")
    job.wait_for("wrote")
    node.start()
    cluster.start_server()
    cluster.wait_for_job(job.id, lambda view: view["state_saved_at"] > saved_at, "a second save")
    job.lose_node(0)
    job.end()

    assert job.files(2) == [{"ckpt/a": "first", "ckpt/b": "second"}]


def test_ranks_that_each_save_a_share_go_back_together_and_an_elastic_job_keeps_every_share(cluster, script):
    cluster.add_nodes(2)
    body = """
        if ATTEMPT == 1:
            meet()
            write(f"ckpt/rank{RANK}", f"step 1 of {RANK}")
            wait_for("stored")
            if RANK == 0:
                time.sleep(1)  # A save takes less time than the steps between two saves.
                write("ckpt/rank0", "step 2 of 0")
            time.sleep(600)
    """
    job = script(cluster, body, "-N", "1:2", *STATE)
    for rank in (0, 1):
        job.wait_until_stored(f"step 1 of {rank}")
    job.tell("stored")
    job.wait_until_stored("step 2 of 0")
    job.lose_node(1)
    job.end()

    assert job.files(2) == [{"ckpt/rank0": "step 1 of 0", "ckpt/rank1": "step 1 of 1"}]
    assert "Several nodes write the --state" in job.warnings()


def test_a_store_that_fails_is_reported_and_one_node_keeps_its_only_copy(cluster, script, tmp_path):
    cluster.add_nodes(1)
    body = 'ATTEMPT == 1 and (wait_for("broken"), write("ckpt", "only copy"), wait_for("told"), die())'
    job = script(cluster, body, *STATE, "--checkpoint-store", tmp_path / "store")
    job.began(1)
    uid = next((cluster.root / "n1/jobs").glob(f"{job.id}-*")).name
    (tmp_path / f"store/job-{uid}").write_text("in the way")
    job.tell("broken")
    until(lambda: "could not be stored" in job.warnings(), "a warning")
    job.tell("told")
    job.end()

    assert job.began(2) == [({"ckpt": "only copy"}, ["--resume"])]


def test_in_place_state_is_progress_and_is_not_copied(trio, script):
    body = 'RANK or write("ckpt", str(ATTEMPT)); meet(); ATTEMPT < 4 and die()'
    job = script(trio, body, "-N", 2, *STATE, "--retries", 1, "--workdir", trio.project)
    job.end()

    assert [args for _, args in job.began(4)] == [["--resume"]] * 2
    assert job.warnings() == ""
    assert not matching(trio.server.data, f"**/job-{job.id}-*/state")


def test_resume_args_that_a_shell_would_ignore_are_refused(trio):
    run = ("run", "--resume-args", "--resume", "sh", "-c")
    for script in ("true", 'true "$@"'):
        assert "would not pass --resume-args on" in trio.gang(*run, script, check=False).stderr
    trio.gang(*run, 'true "$@"', "sh")


@pytest.mark.parametrize("path", ["/shared/ckpt", "../ckpt", "ckpt/*.pt", ""])
def test_a_path_outside_the_working_folder_is_refused(trio, path):
    result = trio.gang("run", "--state", path, "true", check=False)
    assert result.returncode
    assert "--state" in result.stderr
