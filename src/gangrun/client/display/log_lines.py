"""Prints a job's log lines, each with a tag for its rank or node."""

import re
import sys
import time
from collections.abc import Iterable

from gangrun.client.display import terminal
from gangrun.client.display.ansi import printable
from gangrun.model.api import LogLine
from gangrun.util.terminal_text import log_text

_RANK_COLOURS = ("cyan", "green", "magenta", "blue", "yellow", "bright_cyan", "bright_magenta", "bright_blue")


def print_lines(lines: Iterable[LogLine], *, times: bool = False) -> None:
    """Prints the job's output to standard output, and gangrun's notes to standard error."""
    colour = terminal.has_colour(sys.stdout)
    tags: dict[tuple[int | None, str | None, str | None], str] = {}
    for line in lines:
        stamp = f"{time.strftime('%H:%M:%S', time.localtime(line.time))} " if times else ""
        if line.stream == "gang":
            where = f"{line.node}: " if line.node and not _names(line.text, line.node) else ""
            terminal.note(stamp + (f"{line.role}: " if line.role else "") + where + line.text)
            continue
        source = (line.rank, line.node, line.role)
        if source not in tags:
            colour_name = (
                "bright_black" if line.rank is None else _RANK_COLOURS[line.rank % len(_RANK_COLOURS)]
            )
            tags[source] = terminal.paint(plain_tag(line), sys.stdout, colour_name)
        for part in line.text.removesuffix("\n").split("\n"):
            sys.stdout.write(f"{tags[source]} {stamp}{log_text(part, colour=colour)}\n")
    sys.stdout.flush()


def _names(text: str, node: str) -> bool:
    """Part of a longer name, of a word or of a path does not count."""
    return bool(re.search(rf"(?<![\w/-]){re.escape(node)}(?![\w/-])", text))


def plain_tag(line: LogLine) -> str:
    role = f"{line.role} " if line.role else ""
    if line.stream == "gang":
        return f"[{role}gang]"
    return f"[{role}{printable(line.node or 'gang')}]" if line.rank is None else f"[{role}rank {line.rank}]"
