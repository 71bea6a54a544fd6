import gzip
import json
import os
import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from gangrun.cli.simulate import simulate
from gangrun.model.errors import InvalidError

# On two nodes: a job of 2 h, a gang of 1 h that must wait for it, and then jobs of 3 h and 1 h.
TRACE = """\
job,submit_s,duration_s,gpus,user,queue,limit_s
1,0,7200,8,,,7200
2,0,3600,16,,,3600
3,0,10800,8,,,10800
4,0,3600,8,,,3600
"""
SWF = """\
; Computer: made up
1 0 5 7200 8 -1 -1 8 7200 -1 1 -1 -1 -1 -1 -1 -1 -1
2 0 5 3600 -1 -1 -1 16 3600 -1 1 -1 -1 -1 -1 -1 -1 -1
3 0 5 10800.000 8 -1 -1 8 10800 -1 1 -1 -1 -1 -1 -1 -1 -1
4 0 5 3600 8 -1 -1 8 3600 -1 1 -1 -1 -1 -1 -1 -1 -1
"""


@pytest.fixture
def run(tmp_path):
    def run(*options, trace=TRACE, name="trace.csv", nodes=2):
        (tmp_path / name).write_bytes(trace if isinstance(trace, bytes) else trace.encode())
        arguments = [tmp_path / name, "--nodes", nodes, *options]
        return CliRunner().invoke(simulate, list(map(str, arguments)), catch_exceptions=False)

    return run


def figures(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def busy_trace(jobs):
    draw, now, lines = random.Random(1), 0.0, ["submit_s,duration_s,gpus"]
    for _ in range(jobs):
        now += draw.expovariate(1 / 1100)
        lines.append(f"{now:.0f},{draw.lognormvariate(7.5, 1.5):.0f},{draw.choice([1, 2, 8, 8, 8, 16, 48])}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("options", "single_h", "gang_h", "evictions"),
    [
        ("--policy fifo", (0 + 3 + 3) / 3, 2, 0),
        ("--policy greedy", (0 + 0 + 2) / 3, 3, 0),
        ("--policy easy --ignore-limits", (0 + 3 + 0) / 3, 2, 0),
        ("", (0 + 3 + 0) / 3, 2, 0),
        ("--ignore-limits", (0 + 3 + 3) / 3, 2, 0),
    ],
)
def test_each_policy_gives_the_delays_worked_out_on_paper(run, options, single_h, gang_h, evictions):
    result = figures(run("--json", *options.split()))
    assert result["single"]["mean_h"] == pytest.approx(single_h, abs=1e-3)
    assert result["gang"] == {"mean_h": gang_h, "p99_h": gang_h, "max_h": gang_h, "jobs": 1}
    assert result["evictions_per_job"] == evictions


def test_an_eviction_costs_its_victim_what_was_asked_even_past_its_limit(run):
    trace = "submit_s,duration_s,gpus,limit_s\n0,1800,8,\n0,1800,16,\n0,3600,8,3600"
    result = figures(run("--json", "--preemptible", "100%", "--eviction-cost", "6m", trace=trace))
    assert result["gang"]["max_h"] == 0.5
    assert result["single"]["max_h"] == pytest.approx(0.5 + 0.1 + 0.1, abs=0.01)  # It is resumed once, too.
    assert result["evictions_per_job"] == pytest.approx(1 / 3)


def test_utilization_is_the_traces_work_over_the_clusters_time(run):
    assert figures(run("--json", "--policy", "fifo"))["utilization"] == pytest.approx(8 / 12)


@pytest.mark.slow
def test_lending_beats_both_starvations_on_a_busy_cluster(run):
    options = ["--json", "--preemptible", "0.5"]
    default, fifo, greedy = (
        figures(run(*options, "--policy", policy, trace=busy_trace(600), nodes=8))
        for policy in ("default", "fifo", "greedy")
    )
    assert default["gang"]["mean_h"] < min(fifo["gang"]["mean_h"], greedy["gang"]["mean_h"])
    assert default["single"]["mean_h"] < fifo["single"]["mean_h"]
    assert 0 < default["evictions_per_job"] < 0.5


def test_a_replay_is_the_same_in_every_process(tmp_path):
    (tmp_path / "trace.csv").write_text(busy_trace(200))
    command = [sys.executable, "-m", "gangrun", "simulate", "trace.csv", "-N", "8", "--preemptible", ".5"]
    first, second = (
        subprocess.check_output(
            [*command, "--timeline"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and b"MEAN DELAY" in first


@pytest.mark.parametrize(
    ("trace", "name"),
    [
        (SWF, "trace.swf"),
        (SWF, "trace.txt"),
        (gzip.compress(SWF.encode()), "trace.swf.gz"),
        (TRACE.replace("\n", "\r\n").encode("utf-16"), "trace.csv"),
        ("Our jobs\n\n" + TRACE.upper().replace(",", ";").replace("10800", "10800,0") + ";;;\n", "trace.csv"),
        (TRACE + "Total,0,25200,40,,,25200\n", "trace.csv"),
        (TRACE.replace("7200,8", "7200.000,8.000"), "trace.csv"),
        (TRACE.replace(",", "\t").replace("10800", "10 800"), "trace.tsv"),
    ],
)
def test_a_trace_means_the_same_however_it_was_saved(run, trace, name):
    assert figures(run("--json", trace=trace, name=name)) == figures(run("--json"))


@pytest.mark.parametrize(
    ("trace", "words"),
    [
        ("job,submit_s,gpus\n1,0,8", "no column duration_s"),
        (TRACE.replace("7200,8", "long,8"), "line 2: duration_s is 'long'"),
        (TRACE.replace("7200,8", "7.200,8"), "could be 7200 or about 7"),
        (TRACE.replace("7200,8", "-5,8"), "between 0 and"),
        (TRACE.replace("7200,8", "7200,0.5"), "whole number"),
        (TRACE.replace("7200,8", "7,200,8"), "more fields than columns"),
        (SWF + "5 0 5 60\n", "line 6, has 4 fields"),
        ("submit_s,duration_s,gpus\n", "no job"),
        ("submit_s,duration_s,gpus\n0,60,64", "raise --nodes"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(run, trace, words):
    with pytest.raises(InvalidError, match=words):
        run(trace=trace)


def test_jobs_that_cannot_be_replayed_are_counted_aloud(run):
    result = run("--json", trace=TRACE + "5,0,60,24,,,\n6,0,,8,,,\n7,0,60,0,,,\n")
    assert figures(result)["skipped"] == 2
    assert "larger than the cluster" in result.stderr and "unknown duration" in result.stderr
    assert "1 job with no GPU" in result.stderr and not run().stderr


def test_a_fault_costs_the_outage_and_the_work_since_the_last_checkpoint(run, tmp_path):
    (tmp_path / "faults.csv").write_text("node,down_s,up_s\na,2700,6300\na,3000,3000\n")
    options = [
        "--json",
        "--faults",
        tmp_path / "faults.csv",
        "--eviction-cost",
        "0",
        "--checkpoint-every",
        "30m",
    ]
    result = figures(run(*options, trace="submit_s,duration_s,gpus\n0,7200,16"))
    assert result["gang"]["max_h"] == 1 + 0.25


def test_the_timeline_shows_who_held_the_nodes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "69")
    lines = run("--policy", "fifo", "--timeline", "--svg", tmp_path / "out.svg").stdout.splitlines()
    columns = ["".join(sorted(cells)) for cells in zip(*(line.split()[1] for line in lines[:2]), strict=True)]
    assert columns == ["·▒"] * 20 + ["██"] * 10 + ["▒▒"] * 10 + ["·▒"] * 20
    drawing = ElementTree.parse(tmp_path / "out.svg").getroot()
    gang = [shape for shape in drawing if shape.get("fill") == "#0b4f8a" and shape.get("width") != "12"]
    assert [int(shape.get("width")) for shape in gang] == pytest.approx([167, 167], abs=1)


def test_fair_share_is_replayed_only_if_the_trace_names_its_users(run):
    trace = "submit_s,duration_s,gpus,user\n0,3600,16,ada\n1,3600,16,ada\n1,3600,8,bo\n"
    assert figures(run("--json", trace=trace))["single"]["max_h"] == pytest.approx(1, abs=0.01)
    assert figures(run("--json", "--ignore-users", trace=trace))["single"]["max_h"] == pytest.approx(
        2, abs=0.01
    )
    partly = run("--json", trace=trace.replace("ada", ""))
    assert figures(partly)["single"]["max_h"] == pytest.approx(2, abs=0.01)
    assert "fair share is left out" in partly.stderr
