"""When a restart is warm and when it is not, and how warm ranks are looked after.

torch is a stand-in here. All the jobs start at once, because a parent waits for training to begin.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cluster import Cluster
from support.files import files_with
from support.waiting import until
from support.warm import WarmJob, assert_alike, freeze, orders_folder, script, stand_in_for_torch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("warm")]

_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()"
_DAEMON = "os.system('sleep 999 &')"
_SECRET = "hf_not0on0any0disk"
_HOLD = """
import time
path = os.environ["ORDERS"] + f"/loaded-{os.getpid()}"
while "gang warm" in open("/proc/self/cmdline").read() and not os.path.exists(path): time.sleep(0.1)
"""
# Name -> options, what the script does before it imports torch, and after.
JOBS = {
    "endings": ([], "", ""),
    "lingering": (["--env", "GANG_EXIT_WAIT_S=0.2"], "", ""),
    "supervised": ([], "", ""),
    "stack": ([], "", ""),
    "orphans": ([], "", ""),
    "parent killed": ([], "", ""),
    "ahead": ([], "", ""),
    "ahead killed": ([], "", ""),
    "ahead frozen": ([], "", ""),
    "upgraded": ([], "", "import torch.upgraded"),
    "starved": (["--env", f"ON_IMPORT={_HOLD}"], "", ""),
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
    "process": (["--env", f"ON_IMPORT={_DAEMON}"], "", ""),
    "secret": (["--secret", "TOKEN"], "", "more = os.environ['TOKEN'][::-1]"),
    "copied": (["--secret", "TOKEN"], "os.environ['HEADER'] = 'Bearer ' + os.environ['TOKEN']", ""),
    "optimizer": ([], "", ""),
    "off": (["--no-warm"], "", ""),
}
COMMANDS = {
    "module": ["python", "-X", "utf8", "-m", "package.main", "an argument"],
    "text": ["python", "-Bc", script(), "an argument"],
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
    (folder / "torch/_dynamo.py").write_text("import os; LOADED_BY = os.getpid()")
    return folder


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, library):
    with Cluster(tmp_path_factory.mktemp("warm")) as cluster:
        cluster.enter = lambda host: ["nohup"]  # No rank may inherit the signal that this ignores.
        cluster.add_node("n1")
        del cluster.enter
        cluster.copy_lockstep()
        cluster.write("package/main.py", script())
        words = dict(COMMANDS)
        for index, (name, (options, before, after)) in enumerate(JOBS.items()):
            words[name] = [*options, cluster.write(f"train{index}.py", script(before, after))]
        shell = {"TOKEN": _SECRET}
        jobs = {name: WarmJob.submit(cluster, *words[name], library=library, env=shell) for name in words}
        submitter = [sys.executable, cluster.write("submit.py", FUNCTION), library, orders_folder(cluster)]
        function = subprocess.check_output(submitter, cwd=cluster.project, env=cluster.env, text=True)
        yield jobs | {"function": WarmJob(cluster, function.strip())}


def restarted_warm(job):
    assert job.forecast().startswith("Restarts will be warm")
    facts = job.restart()
    assert facts["warm"], job.cluster.gang("show", job.id).stdout
    return facts


def state_of(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def has_gone(pid):
    return state_of(pid) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("name", ["module", "text", "function"])
def test_modules_and_functions_restart_warm_and_alike(jobs, name):
    job = jobs[name]

    assert_alike(job.facts(1), restarted_warm(job))

    job.order(2, "")
    assert job.cluster.wait_for_end(job.id)["attempts"][1]["warm_nodes"] == 1
    until(lambda: not job.processes(), "nothing to be left under the job's name")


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


def test_a_warm_rank_that_raises_and_stays_alive_is_ended(jobs):
    job = jobs["lingering"]
    restarted_warm(job)

    job.order(2, "import threading; threading.Timer(999, print).start(); raise NameError('gone')")

    assert job.attempt(2, having="cause")["cause"]["message"] == "NameError: gone"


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


def test_warm_ranks_are_ended_when_their_supervisor_is_killed(jobs):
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
    forks = job.forks(2)
    parent.kill()

    until(lambda: all(has_gone(fork.pid) for fork in forks), "the forks to free the parent's memory")
    assert not job.restart()["warm"]
    assert job.attempt(2, having="why_cold")["why_cold"] == "the warm parent was killed"
    job.forecast(2)
    assert job.restart(2)["warm"]


def test_the_next_ranks_are_forked_ahead_with_all_that_is_loaded_and_end_with_the_job(jobs):
    job = jobs["ahead"]
    first = job.forks(2)
    scores = [Path(f"/proc/{fork.pid}/oom_score_adj") for fork in first]
    until(lambda: [path.read_text() for path in scores].count("1000\n") == 1, "a fork that is killed first")

    job.order(1, "import torch._dynamo; time.sleep(999)")
    assert "torch._dynamo" in job.forecast(2)
    until(lambda: all(has_gone(fork.pid) for fork in first), "the forks that lack that module to go")
    waiting = [fork.pid for fork in job.forks(2)]

    facts = job.restart()
    assert facts["pid"] in waiting
    assert_alike(job.facts(1), facts)
    last = job.forks(3)
    job.order(2, "")
    assert job.cluster.wait_for_end(job.id)["attempts"][1]["warm_nodes"] == 1
    until(lambda: all(has_gone(fork.pid) for fork in last), "the unused forks to go")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("victim", ["rank", "supervisor"])
def test_a_restart_is_warm_whatever_happened_to_the_waiting_forks(jobs, victim, signum):
    job = jobs["ahead killed"]
    attempt = len(job.cluster.job(job.id)["attempts"])
    forks = job.waiting(attempt + 1)
    process = forks[victim == "rank"]

    process.send_signal(signum)
    until(lambda: has_gone(process.pid) or state_of(process.pid) == psutil.STATUS_STOPPED, "its effect")

    assert job.restart(attempt)["warm"]
    until(lambda: all(has_gone(fork.pid) for fork in forks), "the unused forks to go")


def test_a_frozen_waiting_supervisor_ends_with_the_job(jobs):
    job = jobs["ahead frozen"]
    job.forecast()
    forks = job.waiting(2)
    freeze(forks[0])

    job.order(1, "")

    job.cluster.wait_for_end(job.id)
    until(lambda: all(has_gone(fork.pid) for fork in forks), "the unused forks to go")


def test_a_library_that_changed_on_disk_is_loaded_afresh(jobs, library):
    job = jobs["upgraded"]
    job.forks(2)
    (library / "torch/upgraded.py").write_text("print('a new release')")

    assert not job.restart()["warm"]
    assert "a new release" in job.cluster.texts(job.id, attempt=2)
    assert "upgraded.py has changed" in job.attempt(2, having="why_cold")["why_cold"]


def test_the_parent_loads_at_low_priority_and_a_restart_waits_for_it(jobs, library):
    job = WarmJob.submit(jobs["starved"].cluster, "--env", f"ON_IMPORT={_HOLD}", "train0.py", library=library)
    (parent,) = until(job.parents, "the parent")
    session = Path(f"/proc/{parent.pid}/autogroup")
    if session.exists():
        until(lambda: session.read_text().split()[-1] == "19", "its session to be niced")
    if os.geteuid() == 0:
        until(lambda: parent.nice() == 19, "it to be niced")
    cold = job.facts(1)

    os.kill(cold["pid"], signal.SIGKILL)
    job.attempt(2, having="number")
    until(lambda: parent.nice() == os.nice(0), "its usual priority")
    (orders_folder(job.cluster) / f"loaded-{parent.pid}").touch()

    assert job.facts(2)["warm"]
    assert job.facts(2)["priority"] == cold["priority"]


def test_a_parent_that_takes_long_gets_its_usual_priority_back(jobs):
    (parent,) = until(jobs["starved"].parents, "the parent")
    session = Path(f"/proc/{parent.pid}/autogroup")

    until(lambda: parent.nice() == os.nice(0), "its usual priority")
    until(lambda: not session.exists() or session.read_text().split()[-1] == "0", "its session's too")

    assert jobs["starved"].forecasts() == []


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
        ("process", "importing torch leaves a process running"),
        ("copied", "the script copies a secret to HEADER before it imports torch"),
    ],
)
def test_when_in_doubt_it_starts_cold_and_says_why(jobs, name, why):
    job = jobs[name]
    assert job.forecast() == f"Restarts will be cold: {why}."

    assert not job.restart()["warm"]
    job.attempt(2, having="why_cold")
    assert f"Attempt 2 started cold: {why}." in job.cluster.gang("show", job.id).stdout
    assert [p for p in job.processes() if p.environ()["GANG_RUN_DIR"].endswith("/warm")] == []


def test_a_warm_rank_has_its_secret_which_stays_out_of_logs_and_files(jobs):
    job = jobs["secret"]
    jobs["copied"].forecast()

    facts = restarted_warm(job)

    assert (facts["more"], facts["environ"]["TOKEN"]) == (_SECRET[::-1], "***")
    assert files_with(job.cluster.nodes["n1"].data, _SECRET) == []


def test_a_slow_module_that_the_script_imports_late_is_loaded_too(jobs):
    job = jobs["optimizer"]
    assert job.forecast() == "Restarts will be warm, with torch loaded."
    late = """
        import gangrun, torch._dynamo
        print("its own" if torch._dynamo.LOADED_BY == os.getpid() else "the parent's")
        while not time.sleep(0.2):
            gangrun.should_stop()
        """

    job.order(1, late)

    assert job.forecast(2) == "Restarts will be warm, with torch, torch._dynamo loaded."
    assert len(job.parents()) == 1
    job.restart()
    job.order(2, late)
    job.cluster.wait_for_lines(job.id, "the parent's", attempt=2)


def test_a_job_that_turns_it_off_gets_no_parent(jobs):
    job = jobs["off"]
    jobs["suspended"].forecast()  # which was submitted at about the same time

    assert (job.parents(), job.forecasts()) == ([], [])
    assert not job.restart()["warm"]
    assert job.attempt(2, having="why_cold")["why_cold"] == "warm restarts are turned off"


def test_the_parent_is_no_longer_the_jobs_when_that_leaves_the_node(jobs):
    job = jobs["suspended"]
    job.forecast()
    assert job.parents()

    job.cluster.gang("suspend", job.id)

    until(lambda: not job.processes(), "the parent to go")


def test_a_restarted_agent_adopts_warm_ranks_and_makes_a_new_parent(cluster, library):
    node = cluster.add_node("n1")
    job = WarmJob.submit(cluster, cluster.write("train.py", script()), library=library)
    hung = WarmJob.submit(cluster, "--env", f"ON_IMPORT={_HOLD}", "train.py", library=library)
    rank = restarted_warm(job)["pid"]
    until(hung.parents, "a parent that never finishes loading")

    job.forks(3)
    node.kill()
    until(lambda: not (job.parents() or hung.parents() or job.in_folder_of(3)), "all to go with their agent")
    node.start()

    job.forecast(2)
    assert not has_gone(rank)
    assert job.restart(2)["warm"]
    assert_alike(job.facts(1), job.facts(3))
