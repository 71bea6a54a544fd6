"""Version 2 against a folder that stands in for it: the test machines bind these controllers to version 1."""

import os

from gangrun.agent.isolation.cgroups import Cgroups
from gangrun.supervisor import oom


def machine(tmp_path, controllers, systemd=False):
    if systemd:
        (tmp_path / "root/run/systemd/system").mkdir(parents=True)
    mount = tmp_path / "fs"
    mount.mkdir()
    (mount / "cgroup.controllers").write_text(controllers)
    (tmp_path / "cgroup").write_text("0::/system.slice/gangrun-agent.service\n")
    (tmp_path / "mountinfo").write_text(f"35 24 0:30 / {mount} rw,nosuid shared:9 - cgroup2 cgroup2 rw\n")
    return Cgroups("n1", tmp_path), mount


def test_version_2_gets_one_group_outside_the_agents_own(tmp_path):
    cgroups, mount = machine(tmp_path, "cpuset cpu io memory pids\n")
    assert cgroups.set_limits("7-abc", 2.5, 1 << 30) == [mount / "gangrun/n1@7-abc"]
    assert (mount / "gangrun/n1@7-abc/cpu.max").read_text() == "250000 100000"
    assert 1 << 30 < int((mount / "gangrun/n1@7-abc/memory.max").read_text()) < 1.1 * (1 << 30)
    cgroups.set_limits("7-abc", 1, 0)
    assert (mount / "gangrun/n1@7-abc/memory.max").read_text() == "max"


def test_under_systemd_only_a_delegated_scope_is_written(tmp_path, monkeypatch):
    cgroups, mount = machine(tmp_path, "cpu memory\n", systemd=True)
    scope, program = mount / "gangrun.slice/gangrun-jobs.scope", tmp_path / "systemd-run"
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls; mkdir -p {scope}/idle')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    for job in ("7-abc", "8-def"):
        assert cgroups.set_limits(job, 1, 1 << 30) == [scope / f"n1@{job}"]
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert "--property=Delegate=yes" in call
    assert {path.name for path in mount.iterdir()} == {"cgroup.controllers", "gangrun.slice"}

    (events := scope / "n1@7-abc/memory.events").write_text("oom_kill 0")
    monkeypatch.setattr(oom, "_counter_file", lambda _: str(events))
    watch = oom.OomWatch()
    events.write_text("oom_kill 1")
    assert watch.evidence([], complete=False) == "job"
    watch.forget()  # as a supervisor does that waited during the attempt before
    assert watch.evidence([], complete=False) == "none"


def test_a_missing_controller_draws_one_warning_and_the_job_runs(tmp_path, caplog):
    cgroups, mount = machine(tmp_path, "memory\n")
    for job in ("7-abc", "8-def"):
        assert cgroups.set_limits(job, 1, 1 << 30) == [mount / f"gangrun/n1@{job}"]
    assert caplog.text.count("not held") == 1
    assert "share of cpu" in caplog.text
