"""When a restart is warm and when it is not, and how warm ranks are looked after.

torch is a stand-in here. All the jobs start at once, because a parent waits for seconds of training.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cluster import Cluster
from support.waiting import until
from support.warm import WarmJob, assert_alike, orders_folder, script, stand_in_for_torch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("warm")]

_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()"
_HOLD = """
import time
path = os.environ["ORDERS"] + "/loading"
while "gang warm" in open("/proc/self/cmdline").read() and not os.path.exists(path): time.sleep(0.1)
"""
# Name -> options, what the script does before it imports torch, and after.
JOBS = {
    "endings": ([], "", ""),
    "supervised": ([], "", ""),
    "stack": ([], "", ""),
    "orphans": ([], "", ""),
    "parent killed": ([], "", ""),
    "upgraded": ([], "", "import torch.upgraded"),
    "loading": (["--env", f"ON_IMPORT={_HOLD}"], "", ""),
    "suspended": ([], "", ""),
    "constant": ([], "os.environ['TORCH_SETTING'] = 'mine'", ""),
    "changing": ([], "os.environ['TORCH_SETTING'] = os.environ['GANG_ATTEMPT']", ""),
    "set late": (
        [],
        "",
        "os.environ['LATE'] = os.environ['GANG_ATTEMPT']; import torch.late; more = torch.late.SEEN",
    ),
    "by rank": (["--procs", 2], "os.environ['TORCH_SETTING'] = os.environ['RANK']", ""),
    "hook": ([], "import sys; sys.meta_path.insert(0, type('', (), {'find_spec': lambda *_: None}))", ""),
    "thread": (["--env", f"ON_IMPORT={_THREAD}"], "", ""),
    "reads rank": (["--env", "ON_IMPORT=os.getenv('RANK')"], "", ""),
    "own code": (["--env", "ON_IMPORT=import lockstep"], "", ""),
    "off": (["--no-warm"], "", ""),
}
COMMANDS = {
    "module": ["python", "-X", "utf8", "-m", "package.main", "an argument"],
    "text": ["python", "-Bc", script(), "an argument"],
    "shell": ["sh", "-c", "python -m package.main"],
}
FUNCTION = """
import gangrun, sys

@gangrun.job(cpus=0.1, env={"PYTHONPATH": sys.argv[1], "ORDERS": sys.argv[2]})
def train(number):
    import os, facts
    seen = facts.of_the_process()
    import torch
    facts.tell(**seen, warm=torch.LOADED_BY != os.getpid())
    facts.train()
    return number + 1

print(train.submit(41).id)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = stand_in_for_torch(tmp_path_factory.mktemp("library"))
    (folder / "torch/late.py").write_text("import os; SEEN = os.getenv('LATE')")
    (folder / "torch/upgraded.py").touch()
    return folder


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, library):
    with Cluster(tmp_path_factory.mktemp("warm")) as cluster:
        cluster.add_node("n1")
        cluster.copy_lockstep()
        cluster.write("package/main.py", script())
        words = dict(COMMANDS)
        for index, (name, (options, before, after)) in enumerate(JOBS.items()):
            words[name] = [*options, cluster.write(f"train{index}.py", script(before, after))]
        jobs = {name: WarmJob.submit(cluster, *words[name], library=library) for name in words}
        submitter = [sys.executable, cluster.write("submit.py", FUNCTION), library, orders_folder(cluster)]
        function = subprocess.check_output(submitter, cwd=cluster.project, env=cluster.env, text=True)
        yield jobs | {"function": WarmJob(cluster, function.strip())}


def restarted_warm(job):
    assert job.forecast().startswith("Restarts will be warm")
    facts = job.restart()
    assert facts["warm"]
    return facts


def has_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("name", ["module", "text", "function"])
def test_modules_and_functions_restart_warm_and_alike(jobs, name):
    job = jobs[name]

    assert_alike(job.facts(1), restarted_warm(job))

    job.order(2, "")
    assert job.cluster.wait_for_end(job.id)["attempts"][1]["warm_nodes"] == 1
    until(lambda: not job.processes(), "the parent to go with the job")


def test_a_warm_rank_ends_as_a_cold_one_does(jobs):
    job = jobs["endings"]
    job.forecast()
    raising = "import atexit; atexit.register(print, 'at exit'); raise TimeoutError('late')"
    for attempt, code in enumerate(
        [raising, raising, "sys.exit(7)", "os.kill(os.getpid(), 2); time.sleep(99)"], 1
    ):
        job.order(attempt, code)
        assert job.facts(attempt + 1)["warm"]

    cold, warm, exited, interrupted = (job.attempt(n, having="cause")["cause"] for n in range(1, 5))
    assert warm == cold
    assert (warm["exception"], warm["exit_code"], exited["exit_code"]) == ("TimeoutError", 1, 7)
    assert interrupted["exit_code"] == 128 + signal.SIGINT
    assert "at exit" in job.cluster.texts(job.id, attempt=2)


def test_a_warm_rank_gets_the_stop_signal_and_leaves_no_process_behind(jobs):
    job = jobs["supervised"]
    facts = restarted_warm(job)
    assert "gang keeper" in " ".join(psutil.Process(facts["parent"]).cmdline())
    job.order(
        2,
        """
        import signal, subprocess
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saving")))
        subprocess.run("setsid sleep 999 & echo daemon $!", shell=True)
        time.sleep(999)
        """,
    )
    daemon = int(job.cluster.wait_for_lines(job.id, r"daemon (\d+)")[0][1])
    assert job.cluster.gang("exec", job.id, "printenv", "GANG_ATTEMPT").stdout.strip() == "2"

    job.cluster.gang("cancel", job.id)

    job.cluster.wait_for_end(job.id, "cancelled")
    assert "saving" in job.cluster.texts(job.id, attempt=2)
    assert has_gone(daemon)


def test_warm_ranks_are_ended_when_their_keeper_is_killed(jobs):
    job = jobs["orphans"]
    facts = restarted_warm(job)

    os.kill(facts["parent"], signal.SIGKILL)

    assert job.facts(3)["warm"]
    assert has_gone(facts["pid"])


def test_a_warm_rank_gives_its_stack(jobs):
    job = jobs["stack"]
    facts = restarted_warm(job)

    os.kill(facts["pid"], int(facts["environ"]["GANG_STACK_SIGNAL"]))

    stack = f"{facts['environ']['GANG_RUN_DIR']}/stacks/0"
    until(lambda: "in train" in Path(stack).read_text(), "its stack")


def test_a_killed_parent_means_one_cold_restart(jobs):
    job = jobs["parent killed"]
    job.forecast()
    (parent,) = job.parents()
    assert Path(f"/proc/{parent.pid}/oom_score_adj").read_text() == "1000\n"
    parent.kill()

    assert not job.restart()["warm"]
    assert job.attempt(2, having="why_cold")["why_cold"] == "the warm parent was killed"
    job.forecast(2)
    assert job.restart(2)["warm"]


def test_a_library_that_changed_on_disk_is_loaded_afresh(jobs, library):
    job = jobs["upgraded"]
    job.forecast()
    (library / "torch/upgraded.py").write_text("print('a new release')")

    assert not job.restart()["warm"]
    assert "a new release" in job.cluster.texts(job.id, attempt=2)
    assert "upgraded.py has changed" in job.attempt(2, having="why_cold")["why_cold"]


def test_the_parent_loads_at_low_priority_and_a_restart_waits_for_it(jobs):
    job = jobs["loading"]
    (parent,) = until(job.parents, "the parent")
    session = Path(f"/proc/{parent.pid}/autogroup")
    if session.exists():
        until(lambda: session.read_text().split()[-1] == "19", "its session to be niced")
    assert parent.nice() == (19 if os.geteuid() == 0 else os.nice(0))
    cold = job.facts(1)

    os.kill(cold["pid"], signal.SIGKILL)
    job.attempt(2, having="number")
    (orders_folder(job.cluster) / "loading").touch()

    assert job.facts(2)["warm"]
    assert job.facts(2)["priority"] == cold["priority"]


def test_a_variable_that_the_script_sets_before_importing_torch_is_honoured(jobs):
    facts = restarted_warm(jobs["constant"])

    assert facts["setting"] == "mine"


def test_a_rank_that_sets_it_otherwise_this_time_starts_again_cold(jobs):
    job = jobs["changing"]
    job.forecast()

    facts = job.restart()

    assert (facts["warm"], facts["setting"]) == (False, "2")
    attempt = job.attempt(2, having="why_cold")
    assert "sets TORCH_SETTING differently" in attempt["why_cold"]
    assert attempt["warm_nodes"] == 0
    assert job.restart(2)["setting"] == "3"
    assert not any("starts again" in text for text in job.cluster.texts(job.id, attempt=3))


def test_a_module_that_reads_what_the_script_sets_later_is_left_to_the_ranks(jobs):
    job = jobs["set late"]

    assert restarted_warm(job)["more"] == "2"
    assert "Not torch.late: importing torch.late reads LATE" in job.forecast()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("by rank", "the script gives each rank its own TORCH_SETTING before it imports torch"),
        ("hook", "the script installs an import hook before it imports torch"),
        ("thread", "importing torch leaves a thread running"),
        ("reads rank", "importing torch reads RANK, which is not the same for every rank and attempt"),
        ("own code", "importing torch runs the job's own lockstep.py"),
    ],
)
def test_when_in_doubt_it_starts_cold_and_says_why(jobs, name, why):
    job = jobs[name]
    assert job.forecast() == f"Restarts will be cold: {why}."

    assert not job.restart()["warm"]
    job.attempt(2, having="why_cold")
    assert f"Attempt 2 started cold: {why}." in job.cluster.gang("show", job.id).stdout
    assert job.parents() == []


@pytest.mark.parametrize(
    ("name", "why"),
    [("off", "warm restarts are turned off"), ("shell", "its ranks are not plain `python` commands")],
)
def test_a_job_that_cannot_use_a_parent_gets_none(jobs, name, why):
    job = jobs[name]
    jobs["suspended"].forecast()  # which was submitted at about the same time

    assert (job.parents(), job.forecasts()) == ([], [])
    assert not job.restart()["warm"]
    assert job.attempt(2, having="why_cold")["why_cold"] == why


def test_the_parent_goes_when_the_job_leaves_the_node(jobs):
    job = jobs["suspended"]
    job.forecast()
    assert job.parents()

    job.cluster.gang("suspend", job.id)

    until(lambda: not job.processes(), "the parent to go")


def test_a_restarted_agent_adopts_warm_ranks_and_makes_a_new_parent(cluster, library):
    node = cluster.add_node("n1")
    job = WarmJob.submit(cluster, cluster.write("train.py", script()), library=library)
    rank = restarted_warm(job)["pid"]

    node.kill()
    until(lambda: not job.parents(), "the parent to go with its agent")
    node.start()

    job.forecast(2)
    assert not has_gone(rank)
    assert job.restart(2)["warm"]
    assert_alike(job.facts(1), job.facts(3))
