"""A checkpoint counts only when it is whole, and the whole gang resumes from the same one."""

import socket
import subprocess
import sys

import pytest
from support.cluster import clean_environment
from support.files import matching
from support.waiting import until

READ_BACK = """
    import gangrun
    saved = gangrun.last_checkpoint()
    files = sorted(str(path.relative_to(saved.path)) for path in saved.path.rglob("*") if path.is_file())
    print(saved.step, *(f"{name}={(saved.path / name).read_text()}" for name in files))
"""
SAVE_THREE = """
    import gangrun
    rank = gangrun.info().rank
    for step in (10, 20, 30):
        with gangrun.checkpoint(step) as folder:
            (folder / "same").write_text("everywhere")
            if rank != 1:
                (folder / "shards").mkdir()
                (folder / "shards" / str(rank)).write_text(f"{rank}@{step}")
"""


def read_back(cluster, source, *options):
    job = cluster.submit("--resume-from", source, *options, cluster.write("read.py", READ_BACK))
    cluster.wait_for_end(job)
    return cluster.texts(job)


@pytest.fixture
def s3():
    """A client for a bucket on moto's server, and the variables that reach it."""
    import boto3

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    argv = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(argv, env=clean_environment(), stderr=subprocess.DEVNULL)
    try:
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "moto to listen")
        url = f"http://127.0.0.1:{port}"
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
        )
        client.create_bucket(Bucket="runs")
        variables = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        yield client, variables
    finally:
        server.kill()
        server.wait()


def test_every_rank_reads_all_files_on_any_node_at_any_world_size(trio):
    source = trio.wait_for_end(trio.submit("-N", 3, trio.write("save.py", SAVE_THREE)))

    assert [saved["step"] for saved in source["checkpoints"]] == [10, 20, 30]
    assert (
        read_back(trio, source["id"], "-N", 2, "--procs", 2)
        == ["30 same=everywhere shards/0=0@30 shards/2=2@30"] * 4
    )
    trio.gang("pull", source["id"], "out", "--checkpoint", 20)
    assert [path.read_text() for path in sorted(trio.project.glob("out/**/shards/*"))] == ["0@20", "2@20"]


def test_a_linked_folder_is_stored_as_its_files(trio):
    trio.write("tokenizer/vocabulary", "words")
    script = (
        "with gangrun.checkpoint(1) as folder: (folder / 'link').symlink_to(os.path.abspath('tokenizer'))"
    )

    source = trio.wait_for_end(trio.submit("python", "-c", f"import gangrun, os\n{script}"))

    assert read_back(trio, source["id"]) == ["1 link/vocabulary=words"]


def test_only_the_last_few_are_kept_in_a_shared_folder(trio, tmp_path):
    options = ("-N", 3, "--checkpoint-store", tmp_path / "store", "--keep-checkpoints", 2)

    view = trio.wait_for_end(trio.submit(*options, trio.write("save.py", SAVE_THREE)))

    assert [saved["step"] for saved in view["checkpoints"]] == [20, 30]
    until(lambda: len(matching(tmp_path, "store/*/*-*")) == 2, "the oldest to be deleted")
    assert sorted(path.read_text() for path in tmp_path.glob("store/*/*/rank-0/shards/0")) == ["0@20", "0@30"]


@pytest.mark.slow
def test_nodes_reach_s3_directly(trio, s3):
    client, variables = s3
    credentials = [word for name, value in variables.items() for word in ("--env", f"{name}={value}")]
    options = ("-N", 3, "--checkpoint-store", "s3://runs/team", "--keep-checkpoints", 1, *credentials)

    source = trio.wait_for_end(trio.submit(*options, trio.write("save.py", SAVE_THREE)))["id"]

    assert read_back(trio, source, *credentials) == ["30 same=everywhere shards/0=0@30 shards/2=2@30"]

    def keys():
        return [one["Key"] for one in client.list_objects_v2(Bucket="runs", Prefix="team/job-")["Contents"]]

    until(lambda: {key.split("/")[2] for key in keys()} == {"1-3"}, lambda: f"old ones to go: {keys()}")
    assert not list(trio.server.data.glob(f"checkpoints/job-{source}-*"))
    trio.gang("pull", source, "out", "--checkpoint", env=variables)
    assert next(trio.project.glob("out/**/shards/2")).read_text() == "2@30"


def test_the_gang_falls_back_together_past_damaged_checkpoints(trio):
    source = trio.wait_for_end(trio.submit("-N", 3, trio.write("save.py", SAVE_THREE)))["id"]
    (stored,) = trio.server.data.glob(f"checkpoints/job-{source}-*")
    (stored / "1-3/rank-2/shards/2").write_text("2@31")
    (stored / "1-2/rank-0/shards/0").unlink()

    assert read_back(trio, source, "-N", 3) == ["10 same=everywhere shards/0=0@10 shards/2=2@10"] * 3

    (stored / "1-1/rank-0/shards/0").write_text("")
    hopeless = trio.gang("run", "--resume-from", source, "read.py", check=False)
    assert hopeless.returncode != 0
    assert "damaged" in hopeless.stderr


@pytest.mark.parametrize(
    ("stage", "resumes_from"), [("before", 1), ("writing", 1), ("raises", 1), ("written", 1), ("after", 2)]
)
def test_a_rank_killed_at_each_stage_of_a_save_resumes_from_the_newest_whole_one(trio, stage, resumes_from):
    trio.copy_lockstep()
    trio.write(
        "save.py",
        """
        import os, signal, sys, gangrun, lockstep
        me, gang = gangrun.info(), lockstep.Lockstep()
        if me.attempt > 1:
            saved = gangrun.last_checkpoint()
            sys.exit(print(saved.step, *sorted(path.read_text() for path in saved.path.iterdir())))

        def reach(stage, step):
            if step == 2 and stage == sys.argv[1]:
                gang.barrier()  # the others have saved their parts
                if stage == "raises":
                    raise OSError("no space")
                os.kill(os.getpid(), signal.SIGKILL)

        for step in (1, 2):
            hook = reach if me.rank == 1 else lambda *_: None
            hook("before", step)
            with gangrun.checkpoint(step) as folder:
                with open(folder / str(me.rank), "w", buffering=1) as file:
                    file.write("whole")
                    file.flush()
                    hook("writing", step)
                    hook("raises", step)
                    file.write(str(step))
                hook("written", step)
            hook("after", step)
        gang.barrier()
        gang.barrier()
        """,
    )

    job = trio.wait_for_end(trio.submit("-N", 3, "save.py", stage))["id"]

    assert trio.texts(job, attempt=2) == [f"{resumes_from}" + f" whole{resumes_from}" * 3] * 3


@pytest.mark.parametrize(
    ("step", "content", "complaint"),
    [("rank", "'x'", "different steps"), ("1", "str(rank)", "both wrote 'state'")],
)
def test_ranks_that_contradict_each_other_get_an_error(trio, step, content, complaint):
    script = (
        "rank = gangrun.info().rank\n"
        f"with gangrun.checkpoint({step}) as folder: (folder / 'state').write_text({content})"
    )

    view = trio.wait_for_end(trio.submit("-N", 2, "python", "-c", f"import gangrun\n{script}"), "failed")

    assert complaint in view["cause"]["message"]
    assert view["checkpoints"] == []
    assert len(view["attempts"]) == 1


def test_a_checkpoint_that_only_rank_1_enters_draws_a_warning(trio):
    script = "import gangrun\nif gangrun.info().rank == 1:\n  with gangrun.checkpoint(5): pass"

    result = trio.gang("run", "-N", 2, "python", "-c", script)

    assert "step 5 does not count: rank 0" in result.stderr


def test_at_most_two_are_pending_and_a_clean_exit_waits_for_the_last(trio):
    trio.write(
        "fast.py",
        """
        import os, gangrun
        most = 0
        for step in range(12):
            with gangrun.checkpoint(step) as folder:
                (folder / "big").write_bytes(os.urandom(4 << 20))
            parts = {*os.listdir(folder.parents[1] / "ready"), *os.listdir(folder.parents[1] / "sending")}
            most = max(most, len(parts))
        print(most)
        """,
    )

    view = trio.wait_for_end(trio.submit("--keep-checkpoints", 20, "fast.py"))

    assert view["checkpoints"][-1]["step"] == 11
    assert trio.texts(view["id"]) in (["1"], ["2"])


@pytest.mark.slow
def test_torch_distributed_checkpoint_works_inside_and_reshards(trio):
    trio.write(
        "sharded.py",
        """
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, gangrun
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor
        dist.init_process_group("gloo")
        mesh, saved = init_device_mesh("cpu", (dist.get_world_size(),)), gangrun.last_checkpoint()
        state = {"w": distribute_tensor(torch.zeros(6) if saved else torch.arange(6.0), mesh, [Shard(0)])}
        if saved:
            dcp.load(state, checkpoint_id=saved.path)
            print("shard", state["w"].to_local().tolist())
        else:
            with gangrun.checkpoint(1) as folder:
                dcp.save(state, checkpoint_id=folder)
        dist.barrier()
        """,
    )
    source = trio.wait_for_end(trio.submit("-N", 3, "sharded.py"))["id"]

    output = trio.gang("run", "-N", 2, "--resume-from", source, "sharded.py").stdout

    assert "[rank 0] shard [0.0, 1.0, 2.0]" in output
    assert "[rank 1] shard [3.0, 4.0, 5.0]" in output


def test_outside_a_job_the_calls_act_as_a_gang_of_one(tmp_path):
    script = """if True:
        import gangrun
        assert gangrun.last_checkpoint() is None and not gangrun.should_stop()
        with gangrun.checkpoint(3) as folder:
            (folder / "state").write_text("kept")
        saved, me = gangrun.last_checkpoint(), gangrun.info()
        print(me.rank, me.world_size, saved.step, (saved.path / "state").read_text())
    """

    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=clean_environment(), text=True
    )

    assert output == "0 1 3 kept\n"
