"""Writes a copy of gangrun's in-job API that any Python on the node can import."""

import compileall
import hashlib
import py_compile
import shutil
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import gangrun
from gangrun.agent.isolation.impersonation import impersonate
from gangrun.model.errors import GangError


def write_runtime(data: Path) -> Path:
    """Returns the folder for PYTHONPATH. Its name is a hash, so an upgrade does not affect running jobs."""
    package = Path(gangrun.__file__).parent
    sources = [package / "__init__.py", *sorted((package / "worker").rglob("*.py"))]
    sources += sorted((package / "integrations").glob("*.py"))
    files = {Path("packages/gangrun", source.relative_to(package)): source.read_bytes() for source in sources}
    files[Path("startup/sitecustomize.py")] = (package / "worker/sitecustomize.py").read_bytes()
    folder = data / "lent" / hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    if not folder.exists():
        _shared_patches.cache_clear()  # the data folder may have been deleted under a running agent
        draft = folder.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        for relative, content in files.items():
            (draft / relative).parent.mkdir(parents=True, exist_ok=True)
            (draft / relative).write_bytes(content)
        # Every Python of a job loads these files, and many may not write bytecode themselves.
        py_compile.compile(str(draft / "startup/sitecustomize.py"))
        for name in ("recorder", "stub"):
            py_compile.compile(str(draft / f"packages/gangrun/worker/warm/{name}.py"))
        draft.rename(folder)
    return folder / "startup"


def compile_runtime(runtime_dir: Path) -> None:
    """Blocking. A rank that cannot write bytecode would compile the API and the patches at each restart."""
    with impersonate(None):
        compileall.compile_dir(runtime_dir.parent, quiet=2)


def inject_patches(patches: Mapping[str, str], runtime_dir: Path, run_folder: Path) -> dict[str, str]:
    """Puts a framework's patches where `worker/sitecustomize.py` finds them.

    Returns the variables that enable them.
    """
    (run_folder / "patches").symlink_to(_shared_patches(runtime_dir.absolute(), tuple(patches.items())))
    return {"GANG_PATCHES": ",".join(patches)}


@cache
def _shared_patches(runtime_dir: Path, patches: tuple[tuple[str, str], ...]) -> Path:
    files = {f"{library}.py": _source_of(patch) for library, patch in patches}
    folder = runtime_dir.with_name(f"patches-{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}")
    with impersonate(None):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        for name, content in files.items():
            path = folder / name
            if not path.exists() or path.read_bytes() != content:  # A power failure can truncate it.
                path.write_bytes(content)
            path.chmod(0o644)
    return folder


def _source_of(module: str) -> bytes:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise GangError(f"the framework's module {module} is missing on this node: reinstall its package")
    return Path(spec.origin).read_bytes()
