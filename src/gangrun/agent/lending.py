"""A copy of the in-job calls that any Python on the node can import."""

import hashlib
import shutil
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import gangrun
from gangrun.model.errors import GangError

_INTEGRATIONS = ("__init__", "clearml", "lightning", "saving")


def lend(data: Path) -> Path:
    """Returns the folder for PYTHONPATH. Named by content, so an upgrade leaves running jobs their copy."""
    package = Path(gangrun.__file__).parent
    sources = [package / "__init__.py", *sorted((package / "worker").rglob("*.py"))]
    sources += [package / "integrations" / f"{name}.py" for name in _INTEGRATIONS]
    files = {Path("packages/gangrun", source.relative_to(package)): source.read_bytes() for source in sources}
    files[Path("startup/sitecustomize.py")] = (package / "worker/startup.py").read_bytes()
    folder = data / "lent" / hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    if not folder.exists():
        draft = folder.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        for relative, content in files.items():
            (draft / relative).parent.mkdir(parents=True, exist_ok=True)
            (draft / relative).write_bytes(content)
        draft.rename(folder)
    return folder / "startup"


def lend_patches(patches: Mapping[str, str], run_folder: Path) -> dict[str, str]:
    """Puts a framework's patches where `worker/startup.py` looks. Returns the variables that tell it to."""
    folder = run_folder / "patches"
    folder.mkdir(exist_ok=True)
    for library, patch in patches.items():
        with open(f"{folder}/{library}.py", "wb") as file:
            file.write(_source_of(patch))
    return {"GANG_PATCHES": ",".join(patches)}


@cache
def _source_of(module: str) -> bytes:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise GangError(f"the framework's module {module} is missing on this node: reinstall its package")
    return Path(spec.origin).read_bytes()
