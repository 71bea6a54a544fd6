"""A copy of the in-job calls that any Python on the node can import."""

import hashlib
import shutil
from pathlib import Path

import gangrun


def lend(data: Path) -> Path:
    """Returns the folder for PYTHONPATH. Named by content, so an upgrade leaves running jobs their copy."""
    package = Path(gangrun.__file__).parent
    sources = [package / "__init__.py", *sorted((package / "worker").glob("*.py"))]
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
