"""A root agent, and jobs of people who have Unix accounts on its node."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cluster import GANG, Cluster
from support.crashing_sum import assert_resumes_from_a_snapshot
from support.files import matching, stat_each
from support.interactive import ECHO_SERVER, assert_terminal_and_forward_work, screen
from support.waiting import need, until
from support.warm import WarmJob, assert_alike, script, stand_in_for_torch

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("accounts")]
ADA, BO, JOBS, VISION = 61001, 61002, 61003, 61100
WHO = """
    import json, os
    ids = [os.getresuid(), os.getgid(), sorted(os.getgroups())]
    print(json.dumps([*ids, os.environ["HOME"], os.environ["USER"]]))
"""


class Lab(Cluster):
    run_as = None

    def __init__(self, root):
        super().__init__(root)
        homes = {"ada": (ADA, root / "ada"), "bo": (BO, root / "bo"), "jobs": (JOBS, "/nonexistent")}
        passwd = [f"{name}:x:{uid}:{uid}::{home}:/bin/sh" for name, (uid, home) in homes.items()]
        groups = [f"{name}:x:{uid}:" for name, (uid, _) in homes.items()]
        (root / "passwd").write_text("\n".join(["root:x:0:0::/root:/bin/sh", *passwd, ""]))
        (root / "group").write_text("\n".join(["root:x:0:", *groups, f"vision:x:{VISION}:ada", ""]))
        for name in ("ada", "bo"):
            (root / name).mkdir(mode=0o700)
            os.chown(root / name, homes[name][0], homes[name][0])
        self._tokens = {}

    def enter(self, host):
        if host == "server":
            return []
        return [
            "unshare",
            "--mount",
            sys.executable,
            str(Path(__file__).with_name("with_accounts.py")),
            self.root,
        ]

    def of(self, user):
        """The variables of that user's shell."""
        if user not in self._tokens:
            self._tokens[user] = self._connection.call("POST", "/v1/tokens", {"name": user, "role": "user"})
        return {"GANG_TOKEN": self._tokens[user]["token"]}

    def run(self, user, *words, check=True):
        return self.gang("run", *words, env=self.of(user), check=check)

    def who(self, user, *options):
        job = self.submit(*options, self.write("who.py", WHO), env=self.of(user))
        self.wait_for_end(job)
        return json.loads(self.texts(job)[0])


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    need(os.geteuid() == 0, "root")
    with Lab(tmp_path_factory.mktemp("accounts") / "lab") as running:
        running.add_node("n1")
        yield running
        running.cancel_everything()
        until(lambda: not list((running.root / "n1/jobs").glob("[!.]*")), "the job folders to go")


def test_a_job_runs_as_its_submitter_with_their_groups_and_home(lab):
    assert lab.who("ada") == [[ADA] * 3, ADA, [ADA, VISION], str(lab.root / "ada"), "ada"]
    assert lab.who("bo") == [[BO] * 3, BO, [BO], str(lab.root / "bo"), "bo"]


def test_each_account_has_its_own_cache_of_inputs(lab, tmp_path):
    (tmp_path / "data").write_text("one\n")
    for user, uid in (("ada", ADA), ("bo", BO)):
        said = lab.run(user, "--input", f"in/data={tmp_path}/data", "sh", "-c", "stat -c %u in/*; cat in/*")
        assert said.stdout.split() == ["[rank", "0]", str(uid), "[rank", "0]", "one"]


def test_an_accounts_ranks_pass_snapshots_to_the_root_agent_and_back(lab):
    assert_resumes_from_a_snapshot(lab, "--procs", 2, env=lab.of("ada"))


def test_the_policy_maps_a_user_to_an_account_but_never_to_root(lab):
    def refusal():
        said = lab.run("cy", "--retries", "0", "true", check=False)
        assert said.returncode != 0
        return " ".join(said.stderr.split())

    assert "no such Unix account" in refusal()
    lab.gang("policy", "set", "users.cy.account", "root")
    assert "since it is root" in refusal()
    lab.gang("policy", "set", "users.cy.account", "bo")
    assert lab.who("cy")[0] == [BO] * 3


def test_one_account_can_serve_everybody_and_gets_a_home_if_it_has_none(lab):
    lab.add_node("shared", "--run-as", "jobs", "--queue", "shared")
    uids, _, groups, home, name = lab.who("ada", "-q", "shared")
    assert (uids, groups, name) == ([JOBS] * 3, [JOBS], "jobs")
    assert Path(home).stat().st_uid == JOBS


def test_a_job_reaches_neither_the_agent_nor_another_persons_job(lab):
    other = lab.start_counting(env=lab.of("bo"))
    (folder,) = (lab.root / "n1/jobs").glob(f"{other}-*")
    rank = lab.nodes["n1"].job_processes()[-1].pid
    paths = [folder / "work/counting.py", lab.root / "n1/identity.json", f"/proc/{rank}/environ"]
    paths.append(f"/proc/{lab.nodes['n1'].process.pid}/environ")
    script = 'for path; do cat "$path"; done; kill -0 "$0"'
    said = lab.run("ada", "--retries", "0", "--", "sh", "-c", script, rank, *paths, check=False)
    assert all(f"{path}: Permission denied" in said.stdout + said.stderr for path in paths)
    assert "Operation not permitted" in said.stdout + said.stderr
    lab.finish(other)


def test_the_agent_reads_and_writes_for_a_job_only_what_the_job_could(lab):
    roots = lab.root / "roots"
    roots.mkdir(exist_ok=True)
    (roots / "private").write_text("root's alone")
    (roots / "private").chmod(0o600)
    lab.write(
        "save.py",
        """
        import os, sys, time, gangrun
        with gangrun.checkpoint(1) as folder:
            os.symlink(sys.argv[1], os.path.join(folder, "weights"))
        time.sleep(600)
        """,
    )
    for words in (
        ["save.py", roots / "private"],
        ["--checkpoint-store", roots, "save.py", lab.root / "group"],
    ):
        job = lab.submit(*words, env=lab.of("ada"))
        until(
            lambda job=job: "Permission denied" in lab.describe(job),
            lambda job=job: lab.describe(job),
        )
        assert not lab.job(job)["checkpoints"]
        lab.gang("cancel", "--now", job)
    assert os.listdir(roots) == ["private"]


def test_a_terminal_has_the_jobs_account_and_limits(lab):
    job = lab.submit(lab.write("echo.py", ECHO_SERVER), env=lab.of("ada"))
    assert_terminal_and_forward_work(lab, job)
    (rank,) = (process for process in lab.nodes["n1"].job_processes() if "echo.py" in process.cmdline())
    with screen(lab, "exec", "-t", job, env=lab.of("ada")) as terminal:
        assert terminal.take_prompt().ask("id -u; stat -c %u $(tty)") == f"{ADA}\n{ADA}"
        assert terminal.ask(f"cmp /proc/self/cgroup /proc/{rank.pid}/cgroup && echo same") == "same"


def test_checkpoints_results_and_exec_work_across_an_agent_restart_and_a_retry(lab):
    store = lab.root / "ada/store"
    job = lab.start_counting(
        "--checkpoint-store", store, "--keep-checkpoints", "1", save_every=2, env=lab.of("ada")
    )
    lab.wait_for_job(job, lambda view: view["checkpoints"], "a checkpoint")
    node = lab.nodes["n1"]
    node.kill()
    node.start()
    lab.wait_for_node("n1")
    assert lab.gang("exec", job, "--", "sh", "-c", "id -u; echo kept > result.txt").stdout == f"{ADA}\n"
    assert len(lab.job(job)["attempts"]) == 1
    next(process for process in node.job_processes() if "counting.py" in process.cmdline()).kill()
    lab.wait_until_under_way(job, 2)
    lab.finish(job)
    assert {status.st_uid for _, status in stat_each(matching(store, "**/*"))} == {ADA}
    lab.gang("pull", job, lab.root / "pulled")
    assert [path.read_text() for path in (lab.root / "pulled").rglob("result.txt")] == ["kept\n"]


def test_each_account_builds_its_own_environments_and_retention_trims_them(lab):
    lab.write("script.py", "# /// script\n# dependencies = []\n# ///\nimport sys; print(sys.prefix)")
    job = lab.submit("script.py", env=lab.of("bo"))
    lab.wait_for_end(job)
    prefix = Path(lab.texts(job)[0])
    assert prefix.is_relative_to(lab.root / f"n1/accounts/{BO}")
    assert prefix.stat().st_uid == BO

    blobs = lab.root / f"n1/accounts/{BO}/blobs"
    assert list(blobs.glob("[!.]*"))
    lab.cancel_everything()
    lab.gang("policy", "set", "retention.node_caches", "1s")
    until(lambda: not prefix.exists() and not list(blobs.glob("[!.]*")), "the caches to be trimmed")
    lab.gang("policy", "set", "retention.node_caches", "none")


def test_a_job_is_held_to_its_memory_and_cpus_and_its_cgroups_go_with_it(lab):
    need(os.access("/sys/fs/cgroup", os.W_OK), "cgroups")
    lab.write(
        "greedy.py",
        """
        import os, time
        print("threads", os.environ.get("OMP_NUM_THREADS"))
        print(*[line for line in open("/proc/self/cgroup") if "gangrun" in line], sep="", end="", flush=True)
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
        hoard = b"x" * (400 << 20)
        """,
    )
    go = lab.root / "go"
    options = ["--cpus", "0.5", "--mem", "100M", "--retries", "0", "--env", f"GO={go}"]
    job = lab.submit(*options, "greedy.py", env=lab.of("ada"))
    name = lab.wait_for_lines(job, r"gangrun/(\S+)")[0][1]

    def groups():
        return [Path(parent, name) for parent, children, _ in os.walk("/sys/fs/cgroup") if name in children]

    quotas = [path for group in groups() for path in (group / "cpu.max", group / "cpu.cfs_quota_us")]
    (quota,) = filter(Path.exists, quotas)
    assert quota.read_text().split()[0] == "50000"
    assert "threads 1" in lab.texts(job)
    assert len(quota.with_name("cgroup.procs").read_text().split()) == 2  # the supervisor and the rank
    go.touch()
    assert "memory" in lab.wait_for_end(job, "failed")["cause"]["message"]
    until(lambda: not groups(), "its cgroups to go")


def test_a_warm_restart_keeps_the_account_and_its_limits_and_needs_memory_to_spare(lab):
    need(os.access("/sys/fs/cgroup", os.W_OK), "cgroups")
    library, program = stand_in_for_torch(lab.root / "library"), lab.write("train.py", script())
    roomy, tight = (
        WarmJob.submit(lab, "--cpus", 1, "--mem", size, program, library=library, env=lab.of("ada"))
        for size in ("2G", "500M")
    )

    assert tight.forecast() == "Restarts will be cold: the job has less than 1 GiB of memory to spare."
    assert roomy.forecast().startswith("Restarts will be warm")
    (parent,) = roomy.parents()
    assert set(parent.uids()) == {ADA}
    assert Path(f"/proc/{parent.pid}/cgroup").read_text() == roomy.facts(1)["account"][-1]
    warm = roomy.restart()
    assert warm["warm"]
    assert_alike(roomy.facts(1), warm)
    lab.cancel_everything()
    until(lambda: not roomy.processes(), "the parent to go with the job")


def test_a_spare_loads_as_the_jobs_account_in_its_cgroups_and_starts_warm(tmp_path_factory):
    need(os.geteuid() == 0 and os.access("/sys/fs/cgroup", os.W_OK), "root and cgroups")
    with Lab(tmp_path_factory.mktemp("accounts") / "lab") as lab:
        nodes = {name: lab.add_node(name) for name in ("s1", "s2", "s3")}
        library, program = stand_in_for_torch(lab.root / "library"), lab.write("train.py", script())
        job = WarmJob.submit(lab, "-N", 2, "--cpus", 4, program, library=library, env=lab.of("ada"))
        job.forecast()
        used = lab.job(job.id)["attempts"][0]["nodes"]
        (spare,) = nodes.keys() - used
        agent = psutil.Process(nodes[spare].process.pid)
        (parent,) = until(lambda: [p for p in agent.children() if set(p.uids()) == {ADA}], "its parent")
        cgroups = Path(f"/proc/{parent.pid}/cgroup").read_text()

        lab.gang("nodes", "drain", used[1], "--now")

        replacement = job.facts(2, rank=1)
        assert (replacement["warm"], replacement["account"][-1]) == (True, cgroups)
        lab.cancel_everything()


def test_an_agent_says_at_once_why_an_account_will_not_do(lab):
    def refusal(*options):
        words = [*lab.enter("node"), GANG, "agent", *options]
        return subprocess.run(words, env=lab.env, capture_output=True, text=True, check=False).stderr

    assert "no Unix account 'cy'" in refusal("--data", lab.root / "n3", "--run-as", "cy")
    assert "jobs cannot reach" in refusal("--data", lab.root / "bo/agent", "--run-as", "jobs")


def test_links_that_a_job_plants_do_not_lead_the_copying_or_deleting_of_results_elsewhere(lab):
    private = lab.root / "bo/private"
    private.mkdir()
    (private / "list").write_text("secret")
    script = f"""
        if test $GANG_ATTEMPT = 2; then mkdir -p locked/in; chmod 500 locked; exit 0; fi
        truncate -s 50M model.pt; ln -s {private} ../results_1; ln -s {private}/list ../inherited_1
        rmdir $GANG_OUTPUT_DIR; ln -s {private} ../output; exit 1
    """
    job = lab.submit("--retries", 1, "sh", "-c", script, env=lab.of("ada"))
    lab.wait_for_job(job, lambda view: view["state"] in ("succeeded", "failed"), "its end")

    assert {path.name: path.read_text() for path in private.iterdir()} == {"list": "secret"}
    assert not any(one["output_dir"].get("files") for one in lab.get(f"/v1/jobs/{job}/results"))
    for folder in lab.root.glob(f"n1/jobs/{job}-*"):  # Kept, as its output folder could not be read.
        shutil.rmtree(folder)


def test_the_files_that_follow_a_job_belong_to_its_account(lab):
    # By renaming: a first save that is seen open just before a failure counts as half-written.
    script = """
        test $GANG_ATTEMPT = 1 && head -c 2M /dev/zero > new && mv new ckpt && echo saved > other && exit 1
        stat -c "%n %u %s" ckpt other
    """
    job = lab.submit("--state", "ckpt", "--retries", 0, "sh", "-c", script, env=lab.of("ada"))
    lab.wait_for_end(job, "failed")
    until(lambda: not list(lab.root.glob(f"n1/jobs/{job}-*")), "the node to delete the job's folder")
    lab.gang("resume", job, env=lab.of("ada"))
    lab.wait_for_end(job)
    assert lab.texts(job, attempt=2) == [f"ckpt {ADA} {2 << 20}", f"other {ADA} 6"]


def test_the_debugger_files_and_kept_nodes_are_the_users_own(lab):
    script = lab.write("typo.py", "import os\nopen('made', 'w').write('mine')\nbreakpoint()\nundefined")
    ada = {"env": lab.of("ada")}
    job = lab.submit("--keep", "1h", script, **ada)
    lab.wait_for_lines(job, "waits in pdb")
    assert "made" in lab.gang("files", job, **ada).stdout
    assert "typo.py" in lab.gang("stacks", job, **ada).stdout
    for command in ("files", "stacks", "debug"):
        assert "is ada's" in lab.gang(command, job, env=lab.of("bo"), check=False).stderr
    lab.gang("debug", job, "--continue", **ada)
    lab.wait_for_end(job, "failed")
    assert lab.gang("exec", job, "--", "sh", "-c", "cat made; id -u", **ada).stdout == f"mine{ADA}\n"
    assert "Only ada may use" in lab.run("bo", "--on", job, "true", check=False).stderr
    lab.gang("cancel", job, **ada)
