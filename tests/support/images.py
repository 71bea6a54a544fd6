"""Images for tests, made from Debian's static busybox, since no registry can be reached."""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import gangrun
from support.waiting import need

BARE = "localhost/bare:1"
"""A shell and its tools: no C library, no Python."""
WITH_PYTHON = "localhost/python:1"
"""The same, with a PATH that finds this machine's Python once `python_folders` are mounted."""


def python_folders(with_packages=True):
    folders = ["/usr", sys.base_prefix]
    if with_packages:
        folders += [
            sys.prefix,
            Path(gangrun.__file__).parents[1],
            *(p for p in sys.path if "site-packages" in p),
        ]
    paths = {Path(folder) for folder in folders if Path(folder).exists()}
    return sorted(str(path) for path in paths if not paths & set(path.parents))


def write_root(path, scripts=None):
    """A root file system, as a tar file. `scripts` adds executable files, by path."""
    busybox = shutil.which("busybox")
    need(busybox and shutil.which("podman"), "Podman and busybox-static")
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = {f"tools/{name}": "busybox" for name in applets if name != "busybox"}
    links |= {name: f"usr/{name}" for name in ("bin", "lib", "lib64")} | {"usr/bin/sh": "/tools/busybox"}
    files = {"tools/busybox": Path(busybox).read_bytes()}
    files["etc/passwd"] = b"root:x:0:0::/root:/bin/sh\n"
    files |= {name: text.encode() for name, text in (scripts or {}).items()}
    with tarfile.open(path, "w") as archive:

        def add(name, content=b"", **fields):
            entry = tarfile.TarInfo(name)
            for field, value in {"mode": 0o755, "size": len(content), **fields}.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(content))

        for name in ("tools", "etc", "usr", "usr/bin"):
            add(name, type=tarfile.DIRTYPE)
        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)
        for name, content in files.items():
            add(name, content)
        for name, target in links.items():
            add(name, type=tarfile.SYMTYPE, linkname=target)
    return path


def import_image(box, root, name, *changes, podman=("podman",)):
    box.run(*podman, "import", "--quiet", *(f"--change={change}" for change in changes), root, name)


def import_usual(box, podman=("podman",)):
    root = write_root(box.folder / "root.tar")
    import_image(box, root, BARE, "ENV PATH=/tools", 'ENTRYPOINT ["/tools/false"]', podman=podman)
    path = f"ENV PATH={Path(sys.executable).parent}:/usr/bin:/tools"
    import_image(box, root, WITH_PYTHON, path, "ENV FROM_THE_IMAGE=yes", podman=podman)
