"""Runs as `sitecustomize` in every Python process of a job, so that scripts need no change and no install."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _lend_gangrun() -> None:
    # Last on the path: a gangrun that the job installed itself wins.
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "packages"))


def _offer_stacks() -> None:
    """faulthandler works even while the interpreter is stuck in a collective, and needs no ptrace rights."""
    import faulthandler

    path = os.path.join(os.environ["GANG_RUN_DIR"], "stacks", os.environ["RANK"])
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.register(int(os.environ["GANG_STACK_SIGNAL"]), descriptor, all_threads=True)


class _Patcher:
    """Finds nothing itself. It has a library's patch run once the library's own loader is done."""

    def __init__(self, libraries: "list[str]", folder: str) -> None:
        self._libraries, self._folder = set(libraries), folder

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._libraries:
            return None
        others = (f for f in sys.meta_path if not isinstance(f, _Patcher) and hasattr(f, "find_spec"))
        self._libraries.remove(name)  # Another library's hook may ask every finder in turn.
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        finally:
            self._libraries.add(name)
        if spec is not None and spec.loader is not None:
            loader: Any = _PatchingLoader(spec, os.path.join(self._folder, name + ".py"))
            spec.loader = loader
        return spec


class _PatchingLoader:
    def __init__(self, spec: "Any", patch_file: str) -> None:
        self._spec, self._loader, self._patch_file = spec, spec.loader, patch_file

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        from importlib.machinery import SourceFileLoader

        name = self._spec.name
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        patch = type(sys)("_gangrun_patch_" + name.replace(".", "_"))
        patch.__file__ = self._patch_file
        sys.modules[patch.__name__] = patch
        SourceFileLoader(patch.__name__, self._patch_file).exec_module(patch)
        patch.patch(sys.modules.get(name, module))  # A lazy library replaces itself.


def _await_libraries() -> None:
    libraries, folder = os.environ.get("GANG_PATCHES"), os.environ.get("GANG_RUN_DIR")
    if libraries and folder:
        sys.meta_path.insert(0, _Patcher(libraries.split(","), os.path.join(folder, "patches")))


def _run_the_hidden_one() -> None:
    """This file shadows any `sitecustomize` of the environment's own."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _lend_gangrun()
    _await_libraries()
    try:  # noqa: SIM105 (contextlib would slow the start of every process)
        _offer_stacks()
    except (KeyError, OSError):
        pass
    _run_the_hidden_one()
