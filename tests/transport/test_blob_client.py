import hashlib
import os
import random
from contextlib import closing

import pytest
from support.files import matching

from gangrun.model.errors import ConflictError, DamagedError, InvalidError, NotFoundError
from gangrun.model.files import FileEntry, Manifest
from gangrun.storage.manifests import safe_path, unpack
from gangrun.transport import blob_client, pack
from gangrun.transport.connection import Upload


def digest(content):
    return hashlib.sha256(content).hexdigest()


def test_files_are_sent_once_and_come_back_the_same(server, tmp_path):
    contents = [b"", os.urandom(3_000_000), *(os.urandom(20) for _ in range(1100))]
    files = {digest(content): content for content in contents}
    (tmp_path / "large").write_bytes(contents[1])
    sources = files | {blob_client.digest_file(tmp_path / "large"): tmp_path / "large"}
    total, up, down = sum(map(len, contents)), [], []
    assert blob_client.upload(server.admin, sources, lambda *seen: up.append(seen)) == total
    assert blob_client.upload(server.admin, sources) == 0
    blob_client.download(server.node, files, tmp_path / "cache", lambda *seen: down.append(seen))
    assert {path.name: path.read_bytes() for path in (tmp_path / "cache").iterdir()} == files
    for seen in (up, down):
        assert seen == sorted(seen)
        assert seen[-1] == (total, total)


@pytest.mark.parametrize("later", [b"after!", b"longer than it was"])
def test_a_file_that_changes_while_it_is_sent_is_named(server, tmp_path, later):
    (tmp_path / "busy.log").write_bytes(later)
    with pytest.raises(ConflictError, match=r"busy\.log changed"):
        blob_client.upload(server.admin, {digest(b"before"): tmp_path / "busy.log"})


def test_the_server_keeps_nothing_of_a_wrong_or_unfinished_blob(server, tmp_path):
    with pytest.raises(DamagedError):
        blob_client.upload(server.admin, {digest(b"promised"): b"delivered"})
    half = pack.header(digest(b"promised"), 8) + b"prom"
    with pytest.raises(InvalidError, match="middle of a blob"):
        server.admin.call("PUT", "/v1/blobs", Upload(len(half), lambda: [half]))
    with pytest.raises(NotFoundError):
        blob_client.download(server.admin, [digest(b"promised")], tmp_path)
    with pytest.raises(InvalidError):
        server.admin.call("POST", "/v1/blobs/fetch", ["../admin.token"])
    assert not matching(server.data, "blobs/.incoming/*/*")


def test_a_blob_that_rotted_on_the_server_is_not_cached(server, tmp_path):
    name = digest(b"fresh")
    blob_client.upload(server.admin, {name: b"fresh"})
    (server.data / "blobs" / name[:2] / name).write_bytes(b"stale")
    with pytest.raises(DamagedError):
        blob_client.download(server.admin, [name], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_pack_may_be_cut_anywhere(tmp_path):
    contents = [b"", b"a", b"b" * 100, b""]
    stream = b"".join(pack.header(digest(content), len(content)) + content for content in contents)
    chance, got = random.Random(1), []
    for _ in range(50):
        got.clear()
        cuts = [0, *sorted(chance.sample(range(len(stream)), 6)), len(stream)]
        with closing(pack.Unpacker(tmp_path, lambda _, file: got.append(file.path.read_bytes()))) as unpacker:
            for index in range(len(cuts) - 1):
                unpacker.feed(stream[cuts[index] : cuts[index + 1]])
        assert (got, unpacker.whole) == (contents, True)


@pytest.fixture
def cache(tmp_path):
    for name in ("cache", "outside", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "cache" / digest(b"text")).write_bytes(b"text")
    return tmp_path / "cache"


def file(path, **fields):
    return FileEntry(path, digest(b"text"), 4, **fields)


def test_a_folder_comes_back_with_modes_and_links_and_apart_from_the_cache(server, cache, tmp_path):
    manifest = Manifest([file("a/b é.sh", executable=True), file("c")], {"data": "/nowhere"}, ["empty/inner"])
    work = tmp_path / "work"
    for _ in range(2):
        unpack(
            blob_client.get_manifest(server.node, blob_client.put_manifest(server.admin, manifest)),
            cache,
            work,
        )
    assert [bool((work / path).stat().st_mode & 0o100) for path in ("a/b é.sh", "c")] == [True, False]
    assert os.readlink(work / "data") == "/nowhere"
    assert (work / "empty/inner").is_dir()
    (work / "c").write_bytes(b"edit")
    assert (cache / digest(b"text")).read_bytes() == b"text"


def test_unpacking_never_writes_outside(cache, tmp_path):
    work, outside = tmp_path / "work", tmp_path / "outside"
    (work / "old").symlink_to(outside)
    for manifest in (
        Manifest([file("../outside/x")]),
        Manifest([file(f"{outside}/x")]),
        Manifest([file("old/x")]),
        Manifest([file("new/x")], {"new": str(outside)}),
        Manifest([], {"new": str(outside), "new/x": "y"}),
        Manifest(empty_folders=["old/x"]),
    ):
        with pytest.raises(InvalidError):
            unpack(manifest, cache, work)
    (work / "last").symlink_to(outside / "x")
    with pytest.raises(InvalidError):
        safe_path(work, "last")
    unpack(Manifest([file("last")]), cache, work)
    assert not list(outside.iterdir())


def test_a_cached_blob_that_is_cut_short_is_dropped(cache, tmp_path):
    (cache / digest(b"text")).write_bytes(b"")
    with pytest.raises(DamagedError):
        unpack(Manifest([file("x")]), cache, tmp_path / "work")
    assert not list(cache.iterdir())
