"""S3 here is moto's server."""

import hashlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.s3 import moto_s3

from gangrun.model.errors import ConflictError, DeniedError, InvalidError, UnreachableError
from gangrun.model.files import CheckpointId, CheckpointRecord, FileEntry, Prune, checkpoint_key
from gangrun.storage.checkpoints import DamagedError, open_store
from gangrun.transport.connection import Connection


@pytest.fixture(autouse=True)
def no_real_aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def s3_env():
    with moto_s3() as variables:
        yield variables


@pytest.fixture(params=["server", "folder", "s3"])
def store(request, server, tmp_path):
    env = request.getfixturevalue("s3_env") if request.param == "s3" else {}
    place = {"server": "server", "folder": str(tmp_path / "store"), "s3": "s3://bucket/some/prefix/"}
    opened = open_store(place[request.param], server.admin, env)
    opened.check()
    return opened


@pytest.fixture
def prefix():
    return f"job-1-{os.urandom(4).hex()}"


def describe(content, **fields):
    return FileEntry("file", hashlib.sha256(content).hexdigest(), len(content), **fields)


def put(store, key, content, folder, progress=lambda: None):
    (folder / "source").write_bytes(content)
    store.put(key, folder / "source", describe(content), progress)


@pytest.mark.parametrize("size", [0, 17 << 20])
def test_a_file_comes_back_the_same(store, prefix, tmp_path, size):
    content, key, moves = os.urandom(size), f"{prefix}/1-1/rank-0/a b/é?#%2F+.pt", []
    put(store, key, content, tmp_path, lambda: moves.append(1))
    assert len(moves) > (2 if size else 0)
    store.get(key, tmp_path / "new" / "copy", describe(content, executable=True))
    assert (tmp_path / "new" / "copy").read_bytes() == content
    assert (tmp_path / "new" / "copy").stat().st_mode & 0o100


def test_a_missing_or_wrong_file_is_damage_and_leaves_nothing(store, prefix, tmp_path):
    put(store, f"{prefix}/1-1/rank-0/a", b"right", tmp_path)
    for name, content, says in (
        ("b", b"right", "missing"),
        ("a", b"wrong", "checksum"),
        ("a", b"x", "5 bytes"),
    ):
        with pytest.raises(DamagedError, match=says):
            store.get(f"{prefix}/1-1/rank-0/{name}", tmp_path / "new" / "copy", describe(content))
    assert not list(tmp_path.glob("new/*"))


def test_a_failed_put_leaves_the_old_file(store, prefix, tmp_path):
    key = f"{prefix}/1-1/rank-0/a"
    put(store, key, b"old", tmp_path)
    (tmp_path / "source").write_bytes(b"grew meanwhile")
    with pytest.raises(ConflictError, match="changed while"):
        store.put(key, tmp_path / "source", describe(b"new"), lambda: None)
    store.get(key, tmp_path / "copy", describe(b"old"))


def test_a_key_cannot_leave_the_store(store, tmp_path):
    with pytest.raises(InvalidError):
        put(store, "../escaped", b"x", tmp_path)


def test_pruning_spares_kept_newer_and_other_jobs_checkpoints(store, prefix, tmp_path):
    ids = [CheckpointId(1, 9), CheckpointId(1, 10), CheckpointId(2, 2), CheckpointId(2, 10)]
    keys = [checkpoint_key(prefix, saved, 0, "a") for saved in ids]
    keys.append(checkpoint_key(f"{prefix}0", ids[0], 0, "a"))
    for key in keys:
        put(store, key, b"x", tmp_path)
    for job in (prefix, prefix, "job-that-saved-nothing"):
        store.prune(Prune("", job, through=ids[2], keep=[ids[1]]))

    def there(key):
        try:
            store.get(key, tmp_path / "copy", describe(b"x"))
        except DamagedError:
            return False
        return True

    assert [there(key) for key in keys] == [False, True, False, True, True]


def test_prunes_that_overlap_leave_no_manifest_of_a_deleted_checkpoint(store, prefix, tmp_path):
    prunes = []
    for serial in range(1, 17):
        saved = CheckpointRecord(
            id=CheckpointId(1, serial),
            step=serial,
            store="",
            prefix=prefix,
            world_size=1,
            committed_at=0,
            files={0: [describe(b"x")]},
        )
        put(store, checkpoint_key(prefix, saved.id, 0, "file"), b"x", tmp_path)
        prunes.append(Prune("", prefix, through=saved.id, keep=[saved.id], committed=saved))

    with ThreadPoolExecutor(len(prunes)) as pool:
        list(pool.map(store.prune, reversed(prunes)))

    listing = store.list_after(prefix, CheckpointId(0, 0))
    assert (listing.folders, listing.committed) == ([saved.id], [saved])


def assert_fails(store, error, tmp_path):
    for action in (
        store.check,
        lambda: put(store, "job/1-1/rank-0/a", b"x", tmp_path),
        lambda: store.get("job/1-1/rank-0/a", tmp_path / "copy", describe(b"x")),
    ):
        with pytest.raises(error):
            action()


def test_a_store_that_cannot_be_reached_never_looks_damaged(server, s3_env, tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{held.getsockname()[1]}"
        for place, connection, env, error in (
            (str(tmp_path / "unmounted" / "store"), server.node, {}, UnreachableError),
            ("server", Connection(dead, server.agent_token), {}, UnreachableError),
            ("server", Connection(server.url, server.agent_token[:-40] + "0" * 40), {}, DeniedError),
            ("s3://no-bucket", server.node, s3_env, UnreachableError),
            ("s3://bucket", server.node, s3_env | {"AWS_ENDPOINT_URL": dead}, UnreachableError),
            ("s3://bucket", server.node, {"AWS_ENDPOINT_URL": s3_env["AWS_ENDPOINT_URL"]}, DeniedError),
        ):
            assert_fails(open_store(place, connection, env), error, tmp_path)


def test_credentials_that_s3_rejects_never_look_like_damage(server, s3_env, tmp_path, monkeypatch):
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
    assert_fails(open_store("s3://bucket", server.node, s3_env), DeniedError, tmp_path)


def test_a_bare_mount_point_never_looks_damaged(server, tmp_path):
    store = open_store(str(tmp_path / "store"), server.node, {})
    store.check()
    with pytest.raises(UnreachableError, match="mounted"):
        store.get("job/1-1/rank-0/a", tmp_path / "copy", describe(b"x"))


def test_s3_without_boto3_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3.s3.transfer", None)
    with pytest.raises(InvalidError, match=r"needs boto3.*\[s3\]"):
        open_store("s3://bucket", server.node, {})
