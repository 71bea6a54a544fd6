"""Bad input gets one sentence with the way out, a non-zero status, and no job."""

import socket

import pytest
from support.cluster import Cluster


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("strict"), ["--max-snapshot", "100K"]) as cluster:
        cluster.gang("policy", "set", "queues.small.max_nodes", 2)
        cluster.write("train.py", "")
        cluster.write("typo.toml", 'command = "train.py"\ngpu = 2')
        yield cluster


def refusal(cluster, *words, **keywords):
    before = cluster.get("/v1/jobs")
    result = cluster.gang(*words, check=False, **keywords)
    (said,) = [line for line in result.stderr.splitlines() if not line.startswith("[gang] Code")]
    assert (result.returncode in (1, 2), result.stdout, said[:6]) == (True, "", "gang: ")
    assert len(cluster.get("/v1/jobs")) == len(before)
    return said


@pytest.mark.parametrize(
    ("typed", "parts"),
    [
        ("run -q smal train.py", ["no queue 'smal'", "small"]),
        ("run -q small -N 3 train.py", ["small", "2 nodes"]),
        ("run python trian.py", ["no script trian.py", "train.py"]),
        ("run -f typo.toml", ["typo.toml", "'gpu'", "'gpus'"]),
        ("run -f gone.toml", ["gone.toml", "no such file"]),
        ("run --preemptable train.py", ["--preemptible"]),
        ("run --time 1:30 train.py", ["--time", "1h30m"]),
        ("run --after 404 train.py", ["404", "--after"]),
        ("run -N 2", ["no command"]),
        ("show ../nodes", ["no job", "gang ps"]),
        ("log 1", ["'logs'"]),
    ],
)
def test_a_mistake_is_named(strict, typed, parts):
    said = refusal(strict, *typed.split())
    assert [part for part in parts if part not in said] == []


def test_an_oversized_folder_is_refused_with_its_largest_parts(strict, tmp_path):
    (tmp_path / "data").mkdir()
    with open(tmp_path / "data/huge", "wb") as file:
        file.truncate(2**38)  # Sparse, and far too large to hash within the test's time.
    said = refusal(strict, "run", "true", cwd=tmp_path)
    assert "data/ (256 GiB)" in said
    assert ".gangignore" in said


def test_a_wrong_token_is_named(strict):
    assert "admin.token" in refusal(
        strict, "run", "train.py", "x", env={"GANG_TOKEN": strict.token[:-8] + "0" * 8}
    )


@pytest.mark.parametrize("typed", ["run train.py", "wait 1", "login"])
def test_an_unreachable_server_is_named_without_a_long_wait(strict, typed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert f"Cannot reach the server at {url}" in refusal(strict, "--server", url, *typed.split())


def test_a_job_that_fits_no_node_yet_is_accepted_with_a_warning(strict):
    result = strict.gang("run", "-d", "-N", 4, "--gpus", 8, "train.py")
    assert "Warning: The job waits for 4 nodes" in result.stderr
    assert strict.job(result.stdout.removesuffix("\n"))["state"] == "queued"
