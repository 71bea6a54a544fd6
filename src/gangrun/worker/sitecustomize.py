"""Runs as `sitecustomize` in every Python process of a job, so that scripts need no change and no install."""

import os
import sys

# The classes of `importlib.machinery`, from a module that is always loaded. Each import slows every start.
from _frozen_importlib_external import PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

_INJECTED = os.path.join(os.path.dirname(os.path.dirname(__file__)), "packages")


def _inject_gangrun() -> None:
    # Last on the path: a gangrun that the job installed itself wins.
    sys.path.append(_INJECTED)


def _rank() -> str:
    """As `identity.own_rank`. Empty outside a rank."""
    env = os.environ
    is_set = "RANK" in env and "LOCAL_RANK" in env and "WORLD_SIZE" in env
    return env.get("RANK" if is_set or "GANG_WORLD_SIZE" not in env else "GANG_RANK", "")


def _enable_stack_dumps() -> None:
    """faulthandler works even while the interpreter is stuck in a collective, and needs no ptrace rights."""
    import faulthandler

    path = os.path.join(os.environ["GANG_RUN_DIR"], "stacks", _rank())
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.register(int(os.environ["GANG_STACK_SIGNAL"]), descriptor, all_threads=True)


def _load(name: str, path: str) -> "Any":
    """By its path, because the job may have installed another release of gangrun."""
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    SourceFileLoader(name, path).exec_module(module)
    return module


class _ExitHooks:
    """Calls `exiting` if the main thread fails, before the interpreter joins threads or runs `atexit` hooks.

    `sys.excepthook` is left alone, because scripts and libraries replace it.
    """

    def __init__(self) -> None:
        """Made before a zygote imports any library, because the first `atexit` hook runs last."""
        self._ended = False
        self._reporter: Any = None
        __import__("atexit").register(self._after_atexit_hooks)

    def install(self) -> None:
        self._folder, self._rank, self._pid = os.environ["GANG_RUN_DIR"], _rank(), os.getpid()
        if "threading" in sys.modules:
            self._run_before_threads_are_joined("threading")
        else:
            sys.meta_path.insert(0, _Patcher(["threading"], self._run_before_threads_are_joined))
        self._run_before_atexit_hooks()
        if sys.implementation.name == "cpython":
            self._watch_system_exit()
        if os.path.exists(os.path.join(self._folder, "exit-noted")):
            self._report("start")

    def _run_before_threads_are_joined(self, name: str) -> None:
        threading: Any = sys.modules[name]
        join_threads = threading._shutdown

        def shutdown() -> None:
            self._on_end()
            join_threads()

        threading._shutdown = shutdown

    def _run_before_atexit_hooks(self) -> None:
        """For a script that never imports `threading`. The hook that was registered last runs first."""
        atexit: Any = __import__("atexit")
        register = atexit.register

        def register_below_ours(*arguments: object, **keywords: object) -> object:
            function = register(*arguments, **keywords)
            if "threading" not in sys.modules:
                register(self._on_end)
            return function

        register(self._on_end)
        atexit.register = register_below_ours

    def _watch_system_exit(self) -> None:
        """The interpreter keeps no record of the `SystemExit` that ends it, but it does read its `code`.

        So that attribute becomes a property. Python has no public way to change a built-in class.
        """
        attributes = __import__("gc").get_referents(vars(SystemExit))[0]
        code, current_frame = attributes["code"], sys._getframe

        def read_code(error: SystemExit) -> object:
            if current_frame().f_back is None:  # no Python code is running, so nothing can catch it any more
                self._on_end(error)
            return code.__get__(error)

        attributes["code"] = property(read_code, code.__set__, code.__delete__)
        if sys.version_info < (3, 12):
            sys.exit = _Exit()  # type: ignore[assignment]

    def _on_end(self, requested: "SystemExit | None" = None) -> None:
        if not self._ended and os.getpid() == self._pid:
            self._ended = True
            if requested is None:
                if hasattr(sys, "last_value"):
                    self._report("uncaught")
            elif (
                type(requested) is not SystemExit  # `exiting` looks for Lightning's subclass
                or not isinstance(code := requested.code, (int, type(None)))
                or code
                or requested.__context__
            ):
                self._report("exit", requested)

    def _after_atexit_hooks(self) -> None:
        if self._reporter and os.getpid() == self._pid:
            self._report("finish")

    def _report(self, event: str, *arguments: object) -> None:
        try:
            if self._reporter is None:
                exiting = _load("_gangrun_exiting", os.path.join(_INJECTED, "gangrun/worker/exiting.py"))
                self._reporter = exiting.Reporter(self._folder, self._rank)
            getattr(self._reporter, event)(*arguments)
        except Exception:  # the job must not notice; its output is then the only evidence
            pass


class _Exit:
    """Replaces `sys.exit`, which before Python 3.12 may end the interpreter without a `SystemExit` object."""

    def __init__(self) -> None:
        self.__wrapped__, self.__module__, self.__name__, self.__qualname__ = sys.exit, "sys", "exit", "exit"

    def __call__(self, *arguments: "Any") -> None:
        try:
            self.__wrapped__(*arguments)
        except SystemExit:  # catching it creates the object
            raise

    def __reduce__(self) -> str:
        return "exit"


class _Patcher:
    """An import hook that calls `patch` just after one of the libraries has been imported."""

    def __init__(self, libraries: "list[str]", patch: "Callable[[str], None]") -> None:
        self._libraries, self._patch = set(libraries), patch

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
            loader: Any = _PatchingLoader(spec, self._patch)
            spec.loader = loader
        return spec


class _PatchingLoader:
    def __init__(self, spec: "Any", patch: "Callable[[str], None]") -> None:
        self._spec, self._loader, self._patch = spec, spec.loader, patch

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._patch(self._spec.name)


def _patch(name: str) -> None:
    patching = _load("_gangrun_patching", os.path.join(_INJECTED, "gangrun/worker/patching.py"))
    for key in _patch_keys:
        if key.partition(":")[0] == name:
            patching.apply(key, _run_folder, _load)


def _install_patches() -> None:
    if any(_patch_keys) and _run_folder:
        sys.meta_path.insert(0, _Patcher([key.partition(":")[0] for key in _patch_keys], _patch))


def _hand_over_or_make_recorder(start: "Any") -> "Any":
    """Only if the agent has made the folder. `start` describes a warm process, and is None for a cold one."""
    folder = os.path.join(_run_folder, "warm")
    if not _run_folder or "GANG_EXEC_ID" in os.environ or not os.path.isdir(folder):
        return None
    recorder = _load("_gangrun_recorder", os.path.join(_INJECTED, "gangrun/worker/warm/recorder.py"))
    argv = start.argv if start else recorder.read_proc("self", "cmdline")
    if start is None and (command := recorder.split_command(argv)):
        accepted = os.path.join(folder, "accepts-" + recorder.checksum(recorder.program_name(command[1])))
        if os.path.exists(accepted) and not os.path.exists(os.path.join(folder, "doubt")):
            _load("_gangrun_stub", os.path.join(_INJECTED, "gangrun/worker/warm/stub.py")).hand_over(folder)
    return recorder.Recorder(folder, argv, start.env if start else recorder.variables_of("self"), bool(start))


def _run_zygote() -> "Any":
    """Returns only in a warm process. Whatever goes wrong, the zygote itself must not go on."""
    try:
        from importlib.util import module_from_spec, spec_from_file_location

        spec: Any = spec_from_file_location(
            "_gangrun_warm", os.path.join(_INJECTED, "gangrun/worker/warm/__init__.py")
        )
        sys.modules[spec.name] = module_from_spec(spec)
        _run_shadowed_sitecustomize()
        return __import__("_gangrun_warm.zygote").zygote.serve(_patch)
    except BaseException:
        try:
            sys.excepthook(*sys.exc_info())
            sys.stderr.flush()
        finally:
            os._exit(1)


def _run_shadowed_sitecustomize() -> None:
    """This file shadows any `sitecustomize` of the environment's own."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _inject_gangrun()
    _exit_hooks = _ExitHooks()
    _warm = _run_zygote() if "GANG_WARM_PARENT" in os.environ else None
    _patch_keys, _run_folder = (
        os.environ.get("GANG_PATCHES", "").split(","),
        os.environ.get("GANG_RUN_DIR", ""),
    )
    try:
        _recorder = _hand_over_or_make_recorder(_warm)
    except OSError:
        _recorder = None
    _install_patches()
    if _rank() and "GANG_RUN_DIR" in os.environ and "GANG_EXEC_ID" not in os.environ:
        _exit_hooks.install()
    try:  # noqa: SIM105 (contextlib would slow the start of every process)
        _enable_stack_dumps()
    except (KeyError, OSError):
        pass
    if not _warm:
        _run_shadowed_sitecustomize()
    if _recorder:
        _recorder.install()
