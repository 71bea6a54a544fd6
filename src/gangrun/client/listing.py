"""Which files of a working folder go into its snapshot."""

import os
import re
import stat
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gangrun.client.ignore import Rule, deciding_rule, parse_rules, read_rules
from gangrun.client.repository import Repository
from gangrun.client.text_file import is_utf8
from gangrun.model.errors import InvalidError
from gangrun.model.units import format_size

_BUILT_IN = "__pycache__/\n.mypy_cache/\n.pytest_cache/\n.ruff_cache/"
_PULLED = re.compile(r"gang-\d+(\.\d+)?")


class ListedFile(NamedTuple):
    size: int
    executable: bool


class _Scope(NamedTuple):
    """What applies within a folder."""

    git: list[Rule]
    gang: list[Rule]
    tracked: set[str]
    ignored: str | None = None
    """Why the folder itself is ignored; it is entered only for its tracked files."""

    def entering(self, folder: Path) -> "_Scope":
        scope = self
        if repository := Repository.at(folder):
            scope = _Scope(repository.rules(), self.gang, repository.tracked())
        return scope._replace(
            git=scope.git + read_rules(folder / ".gitignore", folder),
            gang=scope.gang + read_rules(folder / ".gangignore", folder),
        )


class Listing:
    """Paths are relative to `folder`. No file is opened, so that an oversized folder is refused quickly."""

    def __init__(self, folder: Path, home: Path) -> None:
        self.folder = folder.resolve()
        self.files: dict[str, ListedFile] = {}
        self.links: dict[str, str] = {}
        self.empty_folders: list[str] = []
        self.warnings: list[str] = []
        self._left_out: dict[str, str] = {}
        self._home = os.path.realpath(home)
        self._built_in = parse_rules(_BUILT_IN, self.folder, "gangrun's own list")
        pending = [(self.folder, "", _inherited_scope(self.folder))]
        while pending:
            path, prefix, scope = pending.pop()
            try:
                pending += self._scan(path, prefix, scope.entering(path))
            except OSError as error:
                if isinstance(error, FileNotFoundError) and prefix:
                    continue  # Deleted since its parent was listed.
                raise unreadable(error) from None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def why_left_out(self, path: str) -> str | None:
        while path and path not in self._left_out:
            path = path.rpartition("/")[0]
        return self._left_out.get(path)

    def check_size(self, limit: int) -> None:
        if self.size <= limit:
            return
        sizes: Counter[str] = Counter()
        for path, file in self.files.items():
            top, slash, _ = path.partition("/")
            sizes[top + slash] += file.size
        largest = [f"{self._narrowed(top, size)} ({format_size(size)})" for top, size in sizes.most_common(4)]
        raise InvalidError(
            f"{self.folder} holds {format_size(self.size)}, over the server's limit of {format_size(limit)} "
            f"for a snapshot, and its largest parts are {', '.join(largest)}: list what the job does not "
            "need in .gangignore, or run in place on shared storage with --workdir."
        )

    def _narrowed(self, top: str, size: int) -> str:
        """`src/data/` rather than `src/`, if that is where all but a trace of it lies."""
        sizes: Counter[str] = Counter()
        for path, file in self.files.items():
            if path.startswith(top) and "/" in path[len(top) :] and top.endswith("/"):
                sizes[path[: path.index("/", len(top)) + 1]] += file.size
        inner, inner_size = sizes.most_common(1)[0] if sizes else (top, 0)
        return self._narrowed(inner, size) if inner_size > 0.98 * size else top

    def _scan(self, folder: Path, prefix: str, scope: _Scope) -> list[tuple[Path, str, _Scope]]:
        with os.scandir(folder) as found:
            entries = list(found)
        if not entries and prefix:
            self.empty_folders.append(prefix[:-1])
        inner = []
        for entry in entries:
            path = prefix + entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            ignored, firmly = self._judge(entry, is_folder, scope)
            if ignored and (firmly or entry.path not in scope.tracked):
                self._left_out[path] = ignored
            elif not is_utf8(path) or (entry.is_symlink() and not is_utf8(os.readlink(entry.path))):
                self._left_out[path] = "a name that is not UTF-8"
                self.warnings.append(
                    f"{os.fsencode(path)!r} is not sent: its name is not UTF-8, so rename it."
                )
            elif is_folder:
                inner.append((Path(entry.path), path + "/", scope._replace(ignored=ignored)))
            else:
                self._add(entry, path)
        return inner

    def _judge(self, entry: os.DirEntry[str], is_folder: bool, scope: _Scope) -> tuple[str | None, bool]:
        """Why it is ignored, if it is, and whether that holds even for a tracked file."""
        if entry.name == ".git" or entry.path == self._home:
            return "the rule against .git and GANG_HOME", True
        if rule := deciding_rule(scope.gang, entry.path, is_folder):
            return rule.source if rule.ignores else None, True
        if scope.ignored:
            return scope.ignored, False
        for rules in (self._built_in, scope.git):
            if (rule := deciding_rule(rules, entry.path, is_folder)) and rule.ignores:
                return rule.source, False
        if is_folder and _PULLED.fullmatch(entry.name):
            return "the rule against `gang pull`'s folders", False
        if is_folder and any(os.path.exists(f"{entry.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            return "the rule against virtual environments", False
        return None, False

    def _add(self, entry: os.DirEntry[str], path: str) -> None:
        try:
            facts = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return
        if stat.S_ISLNK(facts.st_mode):
            self.links[path] = os.readlink(entry.path)
        elif stat.S_ISREG(facts.st_mode):
            self.files[path] = ListedFile(facts.st_size, bool(facts.st_mode & stat.S_IXUSR))


def unreadable(error: OSError) -> InvalidError:
    return InvalidError(
        f"Cannot read {error.filename} for the snapshot ({(error.strerror or '').lower()}): "
        "make it readable, or list it in .gangignore."
    )


def _inherited_scope(folder: Path) -> _Scope:
    """The rules of the folders above, up to the top of the repository."""
    nothing = _Scope([], [], set())
    above = list(folder.parents)
    top = next((index for index, parent in enumerate(above) if Repository.at(parent)), None)
    if top is None or Repository.at(folder):
        return nothing
    scope = nothing
    chain = [*reversed(above[: top + 1]), folder]
    for depth, parent in enumerate(chain[:-1], 1):
        scope = scope.entering(parent)
        rule = deciding_rule(scope.git + scope.gang, str(chain[depth]), True)
        if rule and rule.ignores:
            # Someone who runs from an ignored folder, or under a home that ignores `*`, means it to go.
            return nothing._replace(tracked=scope.tracked)
    return scope
