"""What a snapshot needs to know of a git repository, read from its files, so that git need not be there."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gangrun.client.ignore import Rule, read_rules


class Repository:
    def __init__(self, top: Path, git_folder: Path) -> None:
        self._top = top
        self._own = git_folder
        self._shared = git_folder / _read(git_folder / "commondir").strip()  # Differs in a worktree.

    @classmethod
    def at(cls, folder: Path) -> "Repository | None":
        marker = folder / ".git"
        if os.path.isdir(marker):
            return cls(folder, marker)
        pointer = _read(marker)
        return cls(folder, folder / pointer[7:].strip()) if pointer.startswith("gitdir:") else None

    def rules(self) -> list[Rule]:
        """The user's own ignore file, then the repository's."""
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
        personal = settings / "ignore"
        for config in (
            settings / "config",
            Path(os.path.expanduser("~/.gitconfig")),
            self._shared / "config",
        ):
            for named in re.findall(r'(?im)^\s*excludesfile\s*=\s*"?([^"\n]*?)"?\s*$', _read(config)):
                personal = self._top / os.path.expanduser(named)
        rules: list[Rule] = []
        for file in (personal, self._shared / "info" / "exclude"):
            with suppress(PermissionError):
                rules += read_rules(file, self._top)
        return rules

    def tracked(self) -> set[str]:
        """Absolute paths of the tracked files, and of the folders that hold them."""
        hash_size = 32 if re.search(r"(?i)objectformat\s*=\s*sha256", _read(self._shared / "config")) else 20
        paths: set[str] = set()
        for index in (self._own / "index", *self._own.glob("sharedindex.*")):
            with suppress(OSError, ValueError, IndexError):
                for name in _index_names(index.read_bytes(), hash_size):
                    while name and name not in paths:
                        paths.add(name)
                        name = name.rpartition("/")[0]
        return {os.path.join(self._top, name) for name in paths}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _index_names(data: bytes, hash_size: int) -> Iterator[str]:
    """Versions 2 to 4 of the format that `git help format-index` describes."""
    if data[:4] != b"DIRC":
        return
    version, entries = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
    entry, name = 12, b""
    for _ in range(entries):
        flags = entry + 40 + hash_size
        at = flags + (4 if data[flags] & 0x40 else 2)
        if version < 4:
            end = data.index(b"\0", at)
            name = data[at:end]
            entry += (end - entry + 8) // 8 * 8
        else:
            dropped = data[at] & 0x7F
            while data[at] & 0x80:
                at += 1
                dropped = (dropped + 1) << 7 | data[at] & 0x7F
            end = data.index(b"\0", at + 1)
            name = name[: len(name) - dropped] + data[at + 1 : end]
            entry = end + 1
        yield os.fsdecode(name)
