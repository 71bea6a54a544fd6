"""A checkpoint is found on the node, on a peer or in the store, and a store in trouble stops nothing."""

import os
import signal
import socket
import ssl

import psutil
import pytest
from agent.checkpoints.saving import Saver
from support.files import matching
from support.waiting import until

from gangrun.agent.files import peer_protocol
from gangrun.model.agent_protocol import RunId
from gangrun.server.certificates import derive_peer_credential


def break_store(store):
    """As if it had been unmounted. Returns a function that mends it."""
    away = store.rename(store.with_name("away"))
    return lambda: away.rename(store)


def test_a_node_gets_only_its_own_sharded_files_until_the_number_of_ranks_changes(trio):
    saver = Saver(trio, 1, "sharded", "base=1", options=("-N", 2, "--procs", 2))
    saver.save(1)
    saver.kill_rank(1)

    shared = "from 1 with base-0 base-1 base-2 base-3"
    assert saver.started(2) == [f"{shared} shard-0 shard-1 (6)"] * 2 + [f"{shared} shard-2 shard-3 (6)"] * 2
    saver.finish()
    resized = Saver(trio, 1, "sharded", "base=1", options=("-N", 3, "--resume-from", saver.job))
    assert resized.started(1) == [f"{shared} shard-0 shard-1 shard-2 shard-3 (8)"] * 3
    resized.finish()


def test_a_job_resumes_from_its_nodes_while_the_store_is_away_and_says_so(trio, tmp_path):
    saver = Saver(trio, 1100, options=("-N", 3, "--checkpoint-store", tmp_path / "store"))
    saver.save(1)
    mend = break_store(tmp_path / "store")
    view = saver.save(2, "checkpoints_on_nodes", copied=True)
    assert [saved["step"] for saved in view["checkpoints"]] == [1]
    saver.wait(lambda view: view["warnings"], "a warning")
    assert "checkpoints are not reaching the store" in trio.gang("ps").stdout
    assert "on nodes and peers" in trio.gang("show", saver.job).stdout

    saver.kill_rank(1)
    assert saver.started(2) == ["from 2 with shard-0 shard-1 shard-2 (3)"] * 3
    mend()

    view = saver.finish()
    assert [(saved["step"], saved["attempt"]) for saved in view["checkpoints"]] == [(1, 1), (2, 1)]
    assert (view["warnings"], view["checkpoints_on_nodes"]) == ([], [])


def test_a_changed_file_on_a_node_is_fetched_again(trio):
    saver = Saver(trio, 1100, "sharded", options=("-N", 2))
    first = saver.save(1, copied=True)["nodes"][0]
    for path in saver.cached(first):
        times = path.stat()
        with path.open("r+b") as file:
            file.write(b"rot")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    saver.kill_rank(1)

    assert saver.started(2) == ["from 1 with shard-0 (1)", "from 1 with shard-1 (1)"]
    saver.finish()


def test_nodes_keep_only_the_newest_files_and_none_after_the_job(trio):
    saver = Saver(trio, 64, "base=64", options=("-N", 2))
    for step in range(1, 6):
        nodes = saver.save(step, copied=True)["nodes"]

    until(lambda: [len(saver.cached(node)) for node in nodes] == [4, 4], "its own two files and its peer's")
    saver.finish()
    until(lambda: not any(map(saver.cached, nodes)), "the caches to be deleted")


@pytest.mark.parametrize("store", ["server", "folder"])
def test_an_unchanged_file_is_stored_once_and_outlasts_the_checkpoint_that_brought_it(trio, tmp_path, store):
    root = trio.server.data / "checkpoints" if store == "server" else tmp_path / "store"
    options = ("--keep-checkpoints", 2, *(("--checkpoint-store", root) if store == "folder" else ()))
    saver = Saver(trio, 1, "base=300", options=options)
    for step in (1, 2, 3):
        saver.save(step)
    saver.finish()

    until(lambda: len(matching(root, f"job-{saver.job}-*/*")) == 2, "the first checkpoint to be pruned")
    assert len({path.stat().st_ino for path in matching(root, f"job-{saver.job}-*/*/rank-0/base-0")}) == 1
    again = Saver(trio, 1, "base=300", options=("--resume-from", saver.job))
    assert again.started(1) == ["from 3 with base-0 shard-0 (2)"]
    again.finish()


def test_damage_to_an_unchanged_file_does_not_pass_to_the_next_checkpoint(trio):
    saver = Saver(trio, 1, "base=300")
    saver.save(1)
    (stored,) = trio.server.data.glob(f"checkpoints/job-{saver.job}-*/1-1/rank-0/base-0")
    stored.write_bytes(bytes(300 << 10))
    saver.save(2)
    saver.finish()

    again = Saver(trio, 1, "base=300", options=("--resume-from", saver.job))
    assert again.started(1) == ["from 2 with base-0 shard-0 (2)"]
    again.finish()


def test_a_name_that_is_not_utf_8_comes_back_as_it_was(trio):
    save = "with gangrun.checkpoint(1) as folder: open(os.fsencode(folder) + b'/caf\\xe9', 'w').write('x')"
    source = trio.wait_for_end(trio.submit("python", "-c", f"import gangrun, os\n{save}"))["id"]

    show = "import gangrun, os; print(os.listdir(os.fsencode(gangrun.last_checkpoint().path)))"
    assert "[b'caf\\xe9']" in trio.gang("run", "--resume-from", source, "python", "-c", show).stdout
    trio.gang("pull", source, "named", "--checkpoint")
    assert os.listdir(os.fsencode(trio.project / "named")) == [b"caf\xe9"]


def test_a_file_that_was_linked_in_and_then_rewritten_keeps_its_saved_content(trio):
    trio.write(
        "link.py",
        """
        import gangrun, os, pathlib, signal, time
        if saved := gangrun.last_checkpoint():
            raise SystemExit(print((saved.path / "model").read_bytes()[:3]))
        pathlib.Path("model").write_bytes(b"old" * 500_000)
        with gangrun.checkpoint(1) as folder:
            os.link("model", folder / "model")
        while os.stat("model").st_nlink > 1:
            time.sleep(0.01)
        pathlib.Path("model").write_bytes(b"new" * 500_000)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )

    assert "b'old'" in trio.gang("run", "link.py").stdout


def test_only_the_job_s_own_credential_opens_its_files(trio, tmp_path):
    saver = Saver(trio, 1, options=("-N", 2))
    node = saver.save(1, copied=True)["nodes"][0]
    uid = saver.cached(node)[0].parents[1].name.rpartition("-")[2]
    listening = psutil.Process(trio.nodes[node].process.pid).net_connections()
    (port,) = {one.laddr.port for one in listening if one.status == psutil.CONN_LISTEN}

    def ask(credential):
        context = peer_protocol.make_tls(credential, tmp_path).client
        context.verify_mode = ssl.CERT_NONE
        with socket.create_connection(("127.0.0.1", port)) as plain:
            plain.sendall(peer_protocol.greeting(RunId(saver.job, uid, 0), node))
            assert plain.recv(1) == peer_protocol.WELCOME
            with context.wrap_socket(plain) as secure:
                request = b"\x92\x91\x92\xd9\x40" + saver.cached(node)[0].name.encode() + b"\x00\xc2"
                secure.sendall(peer_protocol.LENGTH.pack(len(request)) + request)
                return peer_protocol.LENGTH.unpack(secure.recv(4))[0]

    assert ask(trio._connection.call("GET", f"/v1/jobs/{saver.job}/peer-credential", into=str)) == 1024
    with pytest.raises(OSError, match=r"UNKNOWN_CA|DECRYPT|EOF|reset|Broken"):
        ask(derive_peer_credential(bytes(32)).decode())
    saver.finish()


@pytest.mark.slow
def test_many_small_files_survive_restarts_of_the_server_and_the_agents(cluster):
    nodes = cluster.add_nodes(2)
    saver = Saver(cluster, 1, "small=1100", options=("-N", 2))
    saver.save(1)
    cluster.server.kill()
    (saver.orders / "save-2").touch()
    until(lambda: all(len(saver.cached(node.name)) >= 2202 for node in nodes), "the second save")
    for node in nodes:
        node.kill()
        node.start()
    cluster.start_server()
    saver.save(2)
    saver.finish()

    again = Saver(cluster, 1, "small=1100", options=("-N", 2, "--resume-from", saver.job))
    assert again.started(1) == ["from 2 with shard-0 shard-1 (2202)"] * 2
    again.finish()
    cluster.gang("pull", saver.job, "out", "--checkpoint")
    assert len(list((cluster.project / "out").iterdir())) == 2202


@pytest.mark.slow
def test_a_frozen_server_delays_no_save_and_the_node_keeps_few(cluster):
    cluster.add_nodes(1)
    saver = Saver(cluster, 30 << 10)
    saver.save(1)
    cluster.server.signal(signal.SIGSTOP)
    try:
        for step in range(2, 10):
            (saver.orders / f"save-{step}").touch()
        until(lambda: matching(cluster.root, "n1/jobs/*/attempt_1/checkpoints/sent/9_9_0"), "the last save")
        until(lambda: len(saver.cached("n1")) <= 4, "older saves to be deleted")
    finally:
        cluster.server.signal(signal.SIGCONT)

    assert saver.finish()["checkpoints"][-1]["step"] == 9


@pytest.mark.slow
def test_a_job_does_not_succeed_without_its_last_checkpoint(trio, tmp_path):
    saver = Saver(trio, 1, options=("--checkpoint-store", tmp_path / "store"))
    saver.save(1)
    break_store(tmp_path / "store")
    saver.save(2, "checkpoints_on_nodes")

    view = saver.finish("failed")

    assert "step 2 could not be stored" in view["cause"]["message"]
    assert "never reached the store, which has the one at step 1" in view["warnings"][0]


@pytest.mark.slow
def test_a_lost_checkpoint_is_not_taken_for_an_inherited_one_with_the_same_id(trio, tmp_path):
    source = Saver(trio, 1)
    source.save(1)
    source.finish()
    saver = Saver(trio, 1, options=("--resume-from", source.job, "--checkpoint-store", tmp_path / "store"))
    saver.started(1)
    mend = break_store(tmp_path / "store")
    node = saver.save(2, "checkpoints_on_nodes")["nodes"][0]
    (saver.orders / "save-2").unlink()
    saver.wait(lambda view: view["warnings"], "the store's failure")
    for path in saver.cached(node):
        path.unlink()

    saver.kill_rank(1)

    trio.wait_for_lines(saver.job, "^from 1 with shard-0", 2)
    mend()
    saver.finish()
