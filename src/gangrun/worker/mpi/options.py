"""Enough of the command lines of Open MPI's and MPICH's `mpirun` to find the programs in them."""

from __future__ import annotations

from dataclasses import dataclass, field

LAUNCHERS = ("mpirun", "mpiexec")
COUNTS = {"n", "np", "c"}
PLACES = {"H", "host", "hosts", "hostlist", "f", "hostfile", "machinefile", "default-hostfile"}
"""Options that name hosts, which only gangrun can know."""

_TWO_VALUES = {"mca", "gmca", "omca", "gomca", "prtemca", "pmixmca", "gpmixmca", "env", "genv"}
_ONE_VALUE = {
    *COUNTS,
    *PLACES,
    *("N", "x", "npernode", "npersocket", "ppn", "ppr", "perhost", "map-by", "rank-by", "bind-to", "membind"),
    *("cpu-set", "cpu-list", "cpus-per-proc", "cpus-per-rank", "slot-list", "rf", "rankfile", "wd", "wdir"),
    *("prefix", "path", "tmpdir", "timeout", "output", "output-filename", "xml-file", "stdin", "xterm", "am"),
    *("tune", "display", "runtime-options", "rtos", "report-pid", "report-uri", "report-events", "app"),
    *("launch-agent", "preload-files", "ompi-server", "personality", "max-restarts", "max-vm-size"),
    *("with-ft", "iface", "launcher", "launcher-exec", "bootstrap", "bootstrap-exec", "rmk", "envlist"),
    *("genvlist", "configfile", "outfile-pattern", "errfile-pattern", "prepend-pattern", "localhost"),
    *("gpus-per-proc", "topolib", "usize", "demux", "nameserver", "forward-signals"),
}


@dataclass
class Part:
    """One program, with the options before it. Colons divide a command line into several."""

    options: list[list[str]] = field(default_factory=list)
    program: list[str] = field(default_factory=list)

    def values(self, names: set[str]) -> list[str]:
        return [option[1] for option in self.options if option[1:] and _name(option[0]) in names]

    def without(self, names: set[str]) -> Part:
        return Part([option for option in self.options if _name(option[0]) not in names], self.program)


def parse(arguments: list[str]) -> list[Part]:
    parts, rest = [Part()], list(arguments)
    while rest:
        word, part = rest.pop(0), parts[-1]
        if word == ":":
            parts.append(Part())
        elif part.program or not word.startswith("-"):
            part.program.append(word)
        elif "=" in word:
            part.options.append(word.split("=", 1))
        else:
            name = _name(word)
            assigned = name in ("env", "genv") and rest and "=" in rest[0]
            amount = 1 if assigned or name in _ONE_VALUE else 2 if name in _TWO_VALUES else 0
            part.options.append([word, *rest[:amount]])
            del rest[:amount]
    return parts


def unparse(parts: list[Part]) -> list[str]:
    words: list[str] = []
    for part in parts:
        words += [":", *(word for option in part.options for word in option), *part.program]
    return words[1:]


def _name(word: str) -> str:
    return word.lstrip("-")
