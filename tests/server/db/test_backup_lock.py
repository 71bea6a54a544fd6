"""No file is deleted while a backup is being made."""

from concurrent.futures import ThreadPoolExecutor

from gangrun.server.db.sqlite import FILE, SqliteDatabase


def test_only_a_backup_holds_up_deleting_and_not_another_thread_that_asks(tmp_path):
    database = SqliteDatabase(tmp_path / FILE)
    with database.backing_up():
        assert not database.may_delete_files()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: database.may_delete_files(), range(2000)))
    database.close()
