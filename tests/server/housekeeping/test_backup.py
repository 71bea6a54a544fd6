import pytest
from server.db.sample import check_secrets_open, everything, files_in, fill, gang, log_loss, save_checkpoint
from server.harness import output, until
from support.files import matching

from gangrun.model.errors import ConflictError, GangError
from gangrun.server.housekeeping import backup

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]


def test_backups_of_running_servers_move_a_cluster_to_postgres_and_s3_and_back(
    start_server, postgres, s3, tmp_path
):
    original = start_server()
    token = fill(original)
    expected = everything(original, token)
    assert "Backed up 4 jobs" in gang("backup", tmp_path / "monday", "--data", original.data)
    saved = files_in(tmp_path / "monday")

    elsewhere = ["--db", postgres.new_database(), "--blobs", s3]
    assert "Restored 4 jobs" in gang("restore", tmp_path / "monday", "--data", tmp_path / "moved", *elsewhere)
    assert files_in(tmp_path / "monday") == saved
    moved = start_server(*elsewhere, data=tmp_path / "moved")
    assert moved.admin_token == original.admin_token
    assert everything(moved, token) == expected
    with pytest.raises(ConflictError, match="is using the database"):
        backup.restore(tmp_path / "monday", tmp_path / "other", elsewhere[1], s3)

    agent = moved.agent()
    run = agent.run()
    agent.ship(run, 0, output("still running"))
    log_loss(agent, run, 0, range(3))
    agent.finish(run)
    moved.get(f"/jobs/{run.job}/wait")
    expected = everything(moved, token)
    backup.back_up(moved.data, elsewhere[1], None, tmp_path / "tuesday", checkpoints=True)
    backup.restore(tmp_path / "tuesday", tmp_path / "back", None, None)
    back = start_server(data=tmp_path / "back")
    assert everything(back, token) == expected
    check_secrets_open(back)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_checkpoint_that_is_replaced_during_a_backup_is_in_it(start_server, backend, tmp_path, monkeypatch):
    server = start_server()
    agent = server.agent()
    run = agent.run(keep_checkpoints=1)
    save_checkpoint(agent, run, 1, b"old")
    copy_objects = backup._copy_objects

    def train_on_first(*arguments, **keywords):
        for serial in (2, 3):
            save_checkpoint(agent, run, serial, b"new")
        copy_objects(*arguments, **keywords)

    monkeypatch.setattr(backup, "_copy_objects", train_on_first)
    backup.back_up(server.data, server.db, None, tmp_path / "copy", checkpoints=True)
    (kept,) = (tmp_path / "copy/checkpoints").glob("job-*/1-1/rank-0/weights")
    assert kept.read_text() == "old"
    save_checkpoint(agent, run, 4, b"newest")
    until(lambda: [path.name for path in matching(server.data, "checkpoints/job-*/*")] == ["1-4"])


def test_nothing_is_overwritten(start_server, tmp_path):
    server = start_server()
    server.submit()
    backup.back_up(server.data, None, None, tmp_path / "copy", checkpoints=True)
    for data, destination, complaint in [
        (server.data, tmp_path / "copy", "already exists"),
        (server.data, server.data / "copy", "inside what it backs up"),
        (tmp_path / "absent", tmp_path / "other", r"has no state\.db"),
    ]:
        with pytest.raises(GangError, match=complaint):
            backup.back_up(data, None, None, destination, checkpoints=True)
    with pytest.raises(GangError, match="is not a backup"):
        backup.restore(tmp_path, tmp_path / "new", None, None)
    with pytest.raises(GangError, match="Another server is using"):
        backup.restore(tmp_path / "copy", server.data, None, None)
    server.kill()
    with pytest.raises(GangError, match="holds jobs already"):
        backup.restore(tmp_path / "copy", server.data, None, None)
