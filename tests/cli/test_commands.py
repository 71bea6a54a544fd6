"""Each command, as a user types it, against a real cluster."""

import json
import stat

import pytest
from support.waiting import until

NO_SERVER = {"GANG_SERVER": "", "GANG_TOKEN": ""}


def test_run_tags_each_rank_and_gives_the_script_its_own_options(trio):
    trio.write("t.py", "import os, sys; print(sys.argv[1:], os.environ['KEY'], os.environ.get('OTHER'))")
    words = ["-N", 2, "--env", "KEY", "--setup", "echo ready", "t.py", "--name", "-N", "--help"]
    result = trio.gang("run", *words, env={"KEY": "sent", "OTHER": "kept here"})
    lines = sorted(result.stdout.splitlines())
    assert [line.split()[1] for line in lines[:2]] == ["ready", "ready"]
    assert lines[2:] == [f"[rank {rank}] ['--name', '-N', '--help'] sent None" for rank in (0, 1)]
    assert all(line.startswith("[gang] ") for line in result.stderr.splitlines())
    assert "(t) succeeded" in result.stderr.splitlines()[-1]


def test_a_failure_is_told_with_its_traceback_and_becomes_the_exit_status(trio):
    trio.write(
        "t.py",
        """
        import os, sys, time
        if os.environ["RANK"] == "0":
            time.sleep(600)
        if sys.argv[1:]:
            sys.exit(7)
        raise ValueError("bad \\x1b[2J[red]batch")
        """,
    )
    job = trio.submit("-N", 2, "--retries", 0, "t.py")
    assert trio.gang("wait", job, check=False).returncode == 1
    shown, view = trio.gang("show", job).stdout, trio.json("show", job)
    assert f"rank 1 on {view['attempts'][0]['nodes'][1]}" in shown.splitlines()[0]
    assert "Traceback" in shown
    assert "ValueError: bad [red]batch" in shown
    assert (view["state"], view["cause"]["rank"]) == ("failed", 1)
    again = trio.gang("rerun", job, "--", "t.py", "exit", check=False)
    assert again.returncode == 7
    assert "rank 1 on" in again.stderr.splitlines()[-1]


def test_a_rerun_has_the_old_code_and_the_new_options(trio):
    trio.write("t.py", "import os; print('old', os.environ['A'], os.environ['B'])")
    trio.write("job.yaml", "command: t.py\nhold: yes\nenv: {A: 010, B: no}")
    job = trio.submit("-f", "job.yaml")
    trio.write("t.py", "print('new')")
    lines = trio.gang("rerun", job, "-N", 2, "--env", "B=yes").stdout.splitlines()
    assert sorted(lines) == ["[rank 0] old 010 yes", "[rank 1] old 010 yes"]


def test_a_folder_is_sent_once_and_known_by_its_digest(trio):
    trio.write("t.py", "print('only in this test')")
    first, second = (trio.gang("run", "-d", "--hold", "t.py") for _ in range(2))
    assert "26 B sent" in first.stderr
    assert "nothing new to send" in second.stderr
    assert trio.job(second.stdout.strip())["spec"]["snapshot"][:12] in first.stderr


def test_logs_can_be_narrowed_and_read_by_machines(trio):
    job = trio.submit("-N", 2, "sh", "-c", "echo a$RANK; echo b$RANK")
    assert len(trio.gang("logs", job, "-f").stdout.splitlines()) == 4
    assert trio.gang("logs", job, "--rank", 1, "--attempt", 1, "--tail", 1).stdout == "[rank 1] b1\n"
    assert [line["text"] for line in trio.json("logs", job, "--rank", 0) if line["rank"] == 0] == ["a0", "b0"]
    followed = trio.gang("logs", job, "-f", "--json").stdout.splitlines()
    assert [json.loads(line) for line in followed] == trio.json("logs", job)
    assert "from 0 to 1" in trio.gang("logs", job, "--rank", 2, check=False).stderr


def test_pull_keeps_every_nodes_files_and_fetches_checkpoints(trio):
    trio.write(
        "t.py",
        """
        import os, pathlib, gangrun
        rank = os.environ["RANK"]
        pathlib.Path("model.pt").write_text(rank)
        pathlib.Path(os.environ["GANG_OUTPUT_DIR"], "same.txt").write_text("same")
        for step in (10, 20):
            with gangrun.checkpoint(step) as folder:
                pathlib.Path(folder, rank).write_text(str(step))
        """,
    )
    job = trio.submit("-N", 2, "t.py")
    second = trio.wait_for_end(job)["nodes"][1]

    def content(folder):
        return {path.name: path.read_text() for path in (trio.project / folder).iterdir()}

    assert f"model.{second}.pt" in trio.gang("pull", job).stdout
    assert content(f"gang-{job}") == {"model.pt": "0", f"model.{second}.pt": "1", "same.txt": "same"}
    trio.gang("pull", "--checkpoint", job)
    assert content(f"gang-{job}/checkpoint-20") == {"0": "20", "1": "20"}
    trio.gang("pull", job, "--checkpoint", 10, "saved")
    assert "--force" in trio.gang("pull", job, "--checkpoint", "saved", check=False).stderr
    assert content("saved") == {"0": "10", "1": "10"}
    assert "choose from 10, 20" in trio.gang("pull", job, "--checkpoint", 15, check=False).stderr


def test_an_array_is_listed_awaited_and_pulled_by_its_id(trio):
    array = trio.submit(
        "--array", "9-11%2", "--retries", 0, "sh", "-c", "echo >out; [ $GANG_ARRAY_INDEX != 10 ]"
    )
    waited = trio.gang("wait", array, "--json", check=False)
    states = [(job["id"], job["state"]) for job in json.loads(waited.stdout)]
    assert states == [(f"{array}.9", "succeeded"), (f"{array}.10", "failed"), (f"{array}.11", "succeeded")]
    assert waited.returncode == 1
    trio.gang("wait", f"{array}.9", f"{array}.11")
    assert [job["id"] for job in trio.json("ps", "--array", array, "--state", "failed")] == [f"{array}.10"]
    trio.gang("pull", array, "all")
    assert {path.parent.name for path in trio.project.glob("all/*/out")} == {"9", "10", "11"}


def test_a_job_is_held_released_suspended_cancelled_and_resumed(trio):
    job = trio.submit("--hold", "sleep", 600)
    assert "gang release" in trio.gang("why", job).stdout
    log = trio.gang("logs", job)
    assert not log.stdout and f"`gang release {job}`. It has printed nothing." in log.stderr
    assert trio.gang("wait", job, "--timeout", "0.1s", check=False).returncode == 124
    assert trio.json("priority", job, "-5")[0]["priority"] == -5
    trio.gang("release", job)
    trio.wait_for_job(job, lambda view: view["state"] == "running")
    assert trio.gang("pull", job).stdout.endswith("has made no files yet.\n")
    assert "gang suspend" in trio.gang("hold", job, check=False).stderr
    trio.gang("suspend", job)
    trio.wait_for_job(job, lambda view: "gang resume" in view["reason"])
    partly = trio.gang("cancel", "999999", job, check=False)
    assert (partly.returncode, "no job '999999'" in partly.stderr) == (1, True)
    trio.wait_for_end(job, "cancelled")
    assert trio.gang("release", job, check=False).returncode == 1
    trio.gang("resume", job, "--time", "2h")
    assert trio.wait_for_job(job, lambda view: view["state"] == "running")["spec"]["time_s"] == 7200


def test_resuming_past_an_unmet_after_is_refused_or_announced(trio):
    first = trio.submit("--hold", "true")
    second = trio.submit("--after", first, "true")
    trio.gang("cancel", second, first)

    refused = trio.gang("resume", second, check=False)
    assert refused.returncode == 1 and f"gang rerun {second}" in refused.stderr
    assert "--after" in trio.gang("rerun", second).stderr

    trio.gang("rm", first)
    assert f"Warning: Job {first}, named by --after" in trio.gang("resume", second).stderr
    trio.wait_for_end(second)


def test_after_an_array_with_a_removed_member_is_announced(trio):
    array = trio.submit("--hold", "--array", "0-1", "true")
    early = trio.submit("--after", array, "true")
    assert "removed" not in trio.gang("show", early).stdout
    trio.gang("cancel", f"{array}.1")
    trio.gang("rm", f"{array}.1")

    warning = f"Members of array {array}, named by --after, have been removed"
    late = trio.gang("run", "-d", "--after", array, "true")
    assert warning in late.stderr and warning in trio.gang("show", late.stdout.strip()).stdout
    assert warning in trio.gang("resume", early).stderr
    trio.gang("cancel", early, late.stdout.strip(), array)


def test_show_promises_no_retries_to_a_job_that_does_not_restart(trio):
    job = trio.submit("--hold", "--no-restart", "true")
    shown = trio.gang("show", job).stdout
    assert "Restart      off" in shown and "retries" not in shown


def test_filters_choose_what_ps_lists_and_cancel_ends(trio):
    mine = trio.submit("--hold", "--name", "pick-\x1b[31mme", "true", env={"GANG_USER": "first"})
    theirs = trio.submit("--hold", "--name", "pick-too", "true", env={"GANG_USER": "second"})
    listed = trio.gang("ps", "--name", "pick-*").stdout.splitlines()
    assert [line.split()[:2] for line in listed[1:]] == [[mine, "pick-me"], [theirs, "pick-too"]]
    assert trio.gang("cancel", check=False).returncode == 2
    assert trio.gang("cancel", "--user", "", "--name", "pick-*", check=False).returncode == 2
    trio.gang("cancel", "--user", "first", "--name", "pick-*")
    assert [trio.job(job)["state"] for job in (mine, theirs)] == ["cancelled", "queued"]


@pytest.mark.slow
def test_held_and_suspended_jobs_are_told_apart_from_other_queued_jobs(trio):
    held, suspended, waiting = (
        trio.submit("--name", "paused", "-N", 9, *flags, "true") for flags in (["--hold"], [], [])
    )
    trio.gang("suspend", suspended)

    def listed(*words):
        return [job["id"] for job in trio.json("ps", "--name", "paused", "--state", *words)]

    assert listed("held") == [held]
    assert listed("held,suspended", "--limit", 1) == [suspended]
    assert listed("held,queued") == [held, suspended, waiting]
    rows = [line.split() for line in trio.gang("compare", held, suspended, waiting).stdout.splitlines()[1:]]
    assert {row[0]: row[1] for row in rows} == {held: "held", suspended: "suspended", waiting: "queued"}
    assert [job["id"] for job in trio.json("cancel", "--name", "paused", "--state", "held")] == [held]


@pytest.mark.slow
def test_ps_leaves_out_old_jobs_only_once_they_have_ended(trio):
    old = trio.submit("--hold", "--name", "many", "true")
    trio.gang("cancel", trio.submit("--hold", "--name", "many", "--array", "1-25", "true"))
    recent = trio.json("ps", "--name", "many")
    assert (len(recent), recent[0]["id"]) == (21, old)
    assert len(trio.json("ps", "--name", "many", "--all")) == 26
    trio.gang("cancel", old)
    assert trio.json("ps", "--name", "many")[0]["id"] == old, "the last to end stays, however old"


@pytest.mark.slow
def test_draining_now_names_the_jobs_that_fail_instead_of_moving(cluster):
    cluster.add_node("n1")
    once, other = (cluster.submit("--cpus", 0.1, *flags, "sleep", 60) for flags in (["--no-restart"], []))
    for job in (once, other):
        until(lambda job=job: "has been running" in cluster.gang("show", job).stdout, "the job to run")

    said = cluster.gang("nodes", "drain", "n1", "--now")

    assert f"Job {once} on n1 does not restart" in said.stderr and f"Job {other} " not in said.stderr
    assert "moving" not in said.stdout
    assert f"Job {once} (sleep) failed" in cluster.gang("wait", once, check=False).stdout


@pytest.mark.slow
def test_an_administrator_looks_after_nodes_policy_and_usage(cluster):
    node = cluster.add_node("n1", "--gpus", "0,1", "--label", "rack=a")
    cluster.gang("run", "--gpus", "all", "--require", "rack=a", "true", env={"GANG_USER": "first"})
    assert [(row["user"], row["gpu_hours"] > 0) for row in cluster.json("usage")] == [("first", True)]
    assert "first" in cluster.gang("usage", "--since", "1h").stdout
    assert cluster.json("usage", "--since", "2999-01-01") == []
    assert len(cluster.gang("usage", "--trace").stdout.splitlines()) == 2

    cluster.gang("policy", "set", "queues.default.max_time", "2d")
    assert "max_time=2d" in cluster.gang("queues").stdout
    cluster.write("policy.toml", cluster.gang("policy").stdout.replace("2d", "1h"))
    cluster.gang("policy", "apply", "policy.toml")
    assert cluster.json("queues")[0]["policy"]["max_time_s"] == 3600

    cluster.gang("nodes", "drain", "n1", "--reason", "new fans")
    row = cluster.gang("nodes", "--labels").stdout.splitlines()[1]
    assert all(part in row for part in ("drained", "rack=a", "new fans"))
    cluster.gang("nodes", "resume", "n1")
    assert [(found["name"], found["state"]) for found in cluster.json("nodes")] == [("n1", "ready")]
    node.kill()
    until(lambda: cluster.node_view("n1")["state"] != "ready")
    cluster.gang("nodes", "rm", "n1")
    assert cluster.json("nodes") == []


def test_a_login_is_checked_kept_private_and_shown_to_no_other_server(trio, tmp_path):
    env = {**NO_SERVER, "GANG_HOME": str(tmp_path)}
    refused = trio.gang("login", trio.url, "--token", trio.agent_token, env=env, check=False)
    assert ("admin.token" in refused.stderr, list(tmp_path.iterdir())) == (True, [])
    trio.gang("login", "--server", trio.url, "--token", trio.token, env=env)
    assert stat.S_IMODE((tmp_path / "login.json").stat().st_mode) == 0o600
    assert "n1" in trio.gang("nodes", env=env).stdout
    elsewhere = trio.gang("nodes", "--server", f"{trio.url}/other", env=env, check=False)
    assert "No token" in elsewhere.stderr
    trio.gang("logout", env=env)
    assert trio.gang("nodes", "--json", env=env).stdout == "[]\n"
    assert "n1" in trio.gang("--server", trio.url, "nodes", "--token", trio.token, env=env).stdout


@pytest.mark.slow
def test_a_shell_completes_commands_ids_and_queues(trio):
    def offered(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_GANG_COMPLETE": "bash_complete"}
        return [choice.partition(",")[2] for choice in trio.gang(env=words).stdout.split()]

    job = trio.submit("--hold", "true")
    assert "_GANG_COMPLETE" in trio.gang("completion", "bash").stdout
    assert offered("gang sus") == ["suspend"]
    assert job in offered("gang logs ")
    assert offered("gang run -q def") == ["default"]
