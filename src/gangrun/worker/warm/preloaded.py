"""What the zygote has loaded, and whether a new process would have loaded the same."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from importlib.machinery import all_suffixes
from typing import Any

from . import env_tracking, fork_safety, recorder, repairs
from .hidden_modules import HiddenModuleFinder
from .main_program import MainProgram
from .preload import Loader
from .proc_title import ProcTitle


class Preloaded:
    """The zygote's modules, and what its forks need to know about them."""

    def __init__(self, title: ProcTitle, recipe: dict[str, Any], loader: Loader) -> None:
        self.title, self._loader, self._options = title, loader, recipe["options"]
        self.launcher_writes: env_tracking.Changes = recipe["launcher_writes"]
        self.variables, self.startup_writes = loader.variables, loader.startup_writes
        self.finder = HiddenModuleFinder(loader.steps, recipe["patched"])
        self._captured = repairs.find_captured_folders(loader.folders)
        sys.path_importer_cache.clear()  # In a fork, freeing these would copy many pages.

    def changed_file(self) -> str | None:
        changed = fork_safety.first_changed(self._loader.stamps)
        return changed and f"{changed} has changed since it was loaded"

    def is_same_python(self, python: str, options: list[str], env: dict[str, str]) -> bool:
        return python == sys.executable and recorder.same_options(self._options, options, env)

    def mismatch(self, env: dict[str, str], main: MainProgram, *, is_launcher: bool) -> str | None:
        """Why the program cannot start warm. Call it in the program's working folder."""
        for name in env_tracking.shared_differences(self.variables, env):
            if env_tracking.is_read_at_start(name):
                return f"{name} has changed"
        on_path = [os.path.abspath(folder) for folder in env.get("PYTHONPATH", "").split(":")]
        for folder in {os.path.abspath(main.folder), *on_path}:
            if file := self._shadowing(folder):
                return f"the job has its own {file}"
        if "matplotlib" in sys.modules and os.path.exists("matplotlibrc"):
            return "the job has its own matplotlibrc"
        for library, importer in {} if is_launcher else self._loader.importers.items():
            if not _imports(library, main.source if importer == "__main__" else _read(importer)):
                return f"the script no longer imports {library}"
        return None

    def enter_folder(self) -> None:
        """Points what depends on the working folder at the new one."""
        now = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":")]
        moved = dict(zip(self._loader.python_path, now))
        sys.path[:] = [moved.get(folder, folder) for folder in sys.path]
        sys.path_importer_cache.clear()
        repairs.replace_captured_folders(self._captured)

    def _shadowing(self, folder: str) -> str | None:
        """A module in the folder that a cold start would find in place of a loaded one, or a missing one."""
        entries, suffixes = [], all_suffixes()
        with suppress(OSError):
            entries = os.listdir(folder)
        for entry in entries:
            name, dot, suffix = entry.partition(".")
            if name in self._loader.looked_for and (not dot or f".{suffix}" in suffixes):
                file = os.path.join(folder, entry if dot else f"{entry}/__init__.py")
                if (
                    os.path.isfile(file)
                    and file != fork_safety.file_of(name)
                    and not recorder.is_installed(file)
                ):
                    return entry
        return None


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _imports(library: str, source: bytes) -> bool:
    statement = rb"(?m)^[^#\n]*\b(?:from[ \t]+|import[ \t]+(?:[\w. \t]+,[ \t]*)*)%s\b"
    return re.search(statement % re.escape(library.encode()), source) is not None
