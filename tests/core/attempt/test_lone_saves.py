"""A script that saves on rank 0 alone has checkpoints, and a rank that is only late is not left out."""

from types import SimpleNamespace

import pytest
from agent.checkpoints.saving import Saver
from sqlalchemy import create_engine
from support.files import matching
from support.waiting import until

from gangrun.model.files import CheckpointId, CheckpointRecord, FileEntry
from gangrun.server.db import manifests, schema

RANK_0_SAVES = """
    import os, signal, sys, time, gangrun
    me, saved = gangrun.info(), gangrun.last_checkpoint()
    if saved:
        sys.exit(print("from", saved.step, *sorted(os.listdir(saved.path))))
    while me.rank and not os.path.exists(sys.argv[1] + "/late"):
        time.sleep(0.02)
    for step in range(1, 31):
        with gangrun.checkpoint(step) as folder:
            (folder / f"rank-{me.rank}").write_bytes(os.urandom(1000))
    while not (me.rank == 0 and os.path.exists(sys.argv[1] + "/die")):
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def start(trio, folder, script=RANK_0_SAVES):
    job = trio.submit("-N", 2, trio.write("alone.py", script), folder)
    trio.wait_for_job(job, lambda view: [one["step"] for one in view["checkpoints"]][-1:] == [30], "step 30")
    return job


def test_rank_0_s_saves_count_and_do_not_pile_up(trio, tmp_path):
    job = start(trio, tmp_path)
    until(lambda: len(matching(trio.server.data, f"checkpoints/job-{job}-*/*")) <= 3, "pruning")

    (tmp_path / "die").touch()

    trio.wait_for_end(job)
    assert trio.texts(job, attempt=2) == ["from 30 rank-0"] * 2


@pytest.mark.slow
def test_a_late_rank_s_files_join_the_checkpoint(trio, tmp_path):
    job = start(trio, tmp_path)

    (tmp_path / "late").touch()
    trio.wait_for_job(
        job,
        lambda view: [(one["step"], one["size"]) for one in view["checkpoints"]][-1:] == [(30, 2000)],
        "both",
    )
    (tmp_path / "die").touch()

    trio.wait_for_end(job)
    assert trio.texts(job, attempt=2) == ["from 30 rank-0 rank-1"] * 2
    trio.gang("pull", job, "both", "--checkpoint")
    assert sorted(path.name for path in (trio.project / "both").iterdir()) == ["rank-0", "rank-1"]


def test_a_single_save_counts_once_the_other_ranks_have_ended(trio):
    script = (
        "import gangrun\nif gangrun.info().rank == 0:\n  with gangrun.checkpoint(5) as f: (f / 'm').touch()"
    )

    view = trio.wait_for_end(trio.submit("-N", 2, "python", "-c", script))

    assert [saved["step"] for saved in view["checkpoints"]] == [5]


@pytest.mark.slow
def test_rank_0_s_saves_stop_counting_once_a_late_rank_begins_to_write(trio, tmp_path):
    script = RANK_0_SAVES.replace("(os.urandom(1000))", "(os.urandom(1000)); time.sleep(600 * me.rank)")
    job = start(trio, tmp_path, script)

    (tmp_path / "late").touch()

    trio.wait_for_job(job, lambda view: not view["checkpoints"] + view["checkpoints_on_nodes"], "none")
    trio.gang("cancel", "--now", job)


@pytest.mark.slow
def test_a_peer_keeps_only_the_newest_of_rank_0_s_saves(trio):
    saver = Saver(trio, 1, "alone", options=("-N", 2))
    (saver.orders / "save-1").touch()
    for step in range(2, 6):
        peer = saver.save(step, copied=True)["nodes"][1]

    until(lambda: len(saver.cached(peer)) == 1, "older copies to be deleted")
    saver.finish()


def test_a_late_rank_s_files_replace_a_long_list_of_files_in_the_database():
    def save_and_load(files):
        saved = CheckpointRecord(
            id=CheckpointId(1, 1),
            step=1,
            store="server",
            prefix="job",
            world_size=2,
            committed_at=0,
            files=files,
            rank_0_alone=len(files) == 1,
        )
        job = SimpleNamespace(id="1", all_checkpoints=[saved])
        manifests.save(connection, [job])
        job.all_checkpoints = [saved.brief()]
        manifests.load(connection, job)
        return job.all_checkpoints[0].files

    many = [FileEntry(str(number), "0" * 64, 1) for number in range(40)]
    with create_engine("sqlite://").connect() as connection:
        schema.manifests.create(connection)
        for files in ({0: many}, {0: many, 1: [FileEntry("late", "1" * 64, 1)]}):
            assert save_and_load(files) == files
