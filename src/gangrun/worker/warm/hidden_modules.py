"""Hides the zygote's preloaded modules from a rank until its script imports them.

At that import, it checks that the script has set the same variables as the cold rank had set by then.
"""

from __future__ import annotations

import copy
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Collection

from . import env_tracking, recorder, repairs
from .preload import Loaded


class HiddenModuleFinder:
    """An import hook that returns a preloaded module when the script imports it."""

    def __init__(self, steps: list[Loaded], patched: Collection[str]) -> None:
        """`patched` names the modules that a framework patches in each rank, just after their import."""
        self._steps, self._patched = steps[:], {*patched, *repairs.RANK_READERS}
        self._step_of: dict[str, int] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._shown: set[int] = set()
        self._needs = [set(step.needs) for step in steps]
        hidden = {name.partition(".")[0] for name in (*(step.name for step in steps), *self._patched)}
        firsts: dict[str, int] = {}
        for index, step in enumerate(steps):
            for name in step.modules:
                library = name.partition(".")[0]
                if library in (*hidden, *recorder.KNOWN) and name in sys.modules:
                    # A library is unhidden as a whole, because its modules already refer to each other.
                    first = firsts.setdefault(library, index)
                    self._step_of[name] = index if name == step.name and name not in self._patched else first
            self._needs[firsts.get(step.name.partition(".")[0], index)] |= step.needs
        self._firsts, self._torch = set(firsts.values()), firsts["torch"]
        self._draw = any(step.draws_from for step in steps)
        self._copies = _find_copies(self._patched)

    def early_difference(self, ours: dict[str, str], theirs: dict[str, str]) -> tuple[str, str] | None:
        """Why and for which module the rank's variables, such as its secrets, rule out a warm start.

        At the module's import, it may be too late to start again.
        """
        for name in env_tracking.shared_differences(ours, theirs):
            for index, step in enumerate(self._steps):
                if name in self._needs[index] and step.found.get(name) == ours.get(name):
                    why = f"importing {step.name} reads {name}, which is different in the warm parent"
                    return why, "torch" if index <= self._torch else step.name
        return None

    def hide(
        self, on_difference: Callable[[str, str], None] | None, after_import: Callable[[str], None]
    ) -> None:
        """`on_difference` gets what differs, and the module for which that matters.

        A launcher has none. It does no training, and its variables are not its workers'.
        """
        self._on_difference, self._after_import = on_difference, after_import
        self._hidden = {name: sys.modules.pop(name) for name in self._step_of}
        self._generators = repairs.generator_states() if on_difference and self._draw else {}
        self._dtype, self._binding = repairs.default_dtype(), recorder.binding()
        finder: Any = self
        sys.meta_path.insert(0, finder)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Must not unhide the module: libraries call `find_spec` to test what is installed."""
        spec: ModuleSpec | None = getattr(self._hidden.get(name), "__spec__", None)
        if name not in self._hidden:
            return None
        spec = copy.copy(spec) if spec else ModuleSpec(name, None)
        loader: Any = _Loader(self, self._hidden[name], spec.loader)
        spec.loader = loader
        return spec

    def unhide(self, name: str) -> None:
        wanted, shown = self._step_of[name], []
        if self._on_difference and "." not in name and (elsewhere := self._found_elsewhere(name)):
            self._on_difference(f"the script now imports {elsewhere}", name)
        for index, step in enumerate(self._steps[: wanted + 1]):
            if index in self._shown:
                continue
            if self._on_difference:
                # A script can reach a submodule without an import, and so pass its step unnoticed.
                if (index == wanted or index in self._firsts) and (why := self._difference(index)):
                    if (
                        index not in (wanted, self._step_of.get(name.partition(".")[0]))
                        and index > self._torch
                    ):
                        continue  # Only another rank may import that library.
                    self._on_difference(why, "torch" if index <= self._torch else step.name)
                env_tracking.apply(step.writes)
            self._shown.add(index)
            sys.path += step.adds_to_path
            for other in [other for other in self._hidden if self._step_of[other] == index]:
                sys.modules.setdefault(other, self._hidden.pop(other))
                shown += [other] if other in self._patched else []
        for other in shown:
            if other in repairs.RANK_READERS:
                repairs.set_rank(other, sys.modules[other])
            elif other != name:  # The import of `name` itself passes through the patches' own hook.
                self._patch_late(other)

    def _difference(self, index: int) -> str | None:
        step = self._steps[index]
        for name in env_tracking.shared_differences(step.found, os.environ):
            unseen = index in self._firsts and (
                name.partition("_")[0].lower() in step.modules
                or (index <= self._torch and env_tracking.may_be_read_by_torch(name))
            )
            if name in self._needs[index] or (unseen and not recorder.is_credential(name)):
                return f"the script sets {name} differently from one start to the next"
        if index == self._torch and (obstacle := recorder.obstacle_since(self._binding)):
            return f"the script {obstacle} before it imports torch"
        if step.draws_from:
            now = repairs.generator_states()
            if any(now[generator] != self._generators[generator] for generator in step.draws_from):
                return f"the script seeds a generator that importing {step.name} draws from"
        if index in self._firsts and repairs.default_dtype() != self._dtype:
            return f"the script changes torch's default dtype before it imports {step.name}"
        return None

    def _patch_late(self, name: str) -> None:
        """Other modules may have imported, by name, what the patch replaces."""
        names = vars(sys.modules[name])
        before = dict(names)
        self._after_import(name)
        for key in [key for key, old in before.items() if names.get(key, old) is not old]:
            for theirs in self._copies.get(key, ()):
                if key in theirs and theirs[key] is before[key]:
                    theirs[key] = names[key]

    def _found_elsewhere(self, name: str) -> str | None:
        loaded = getattr(sys.modules[name], "__file__", None)
        for finder in sys.meta_path:
            if finder is not self and (spec := getattr(finder, "find_spec", lambda *_: None)(name, None)):
                return spec.origin if spec.origin != loaded else None
        return None


def _find_copies(patched: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """For each global of these modules: the globals of every module that has its value under its name.

    The zygote searches, because a fork would copy every page that it reads.
    """
    spaces = {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }
    originals = {(key, id(value)) for name in patched for key, value in spaces.get(name, {}).items()}
    copies: dict[str, list[dict[str, Any]]] = {}
    for names in spaces.values():
        for key, value in names.items():
            if (key, id(value)) in originals:
                copies.setdefault(key, []).append(names)
    return copies


class _Loader:
    def __init__(self, finder: HiddenModuleFinder, module: ModuleType, real: Any) -> None:
        self._finder, self._module, self._real = finder, module, real
        self._spec = getattr(module, "__spec__", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._name = spec.name
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        self._finder.unhide(self._name)
