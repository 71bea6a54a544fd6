"""Ignore files, with git's meaning.

A rule here judges one entry, never what lies under it. Libraries match a folder's contents along with it,
so that `!data/` would bring back the `*.log` files that another ignore file leaves out.
"""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gangrun.client.text_file import decode_text

_TOKEN = re.compile(
    r"(?<![^/])\*{2,}(?:/|\Z)|\*+|\\.?|\[[!^]?+(?:\[:\w+:\]|\\.|.)(?:\[:\w+:\]|\\.|[^]])*+\]|."
)
_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?")
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_NEVER = "(?!)"


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    """Matches an absolute path."""
    ignores: bool
    folders_only: bool
    source: str


@lru_cache(maxsize=64)
def parse_rules(text: str, folder: Path, source: str) -> list[Rule]:
    """The list is shared, so that a loop of submits reads each file's rules once."""
    prefix = re.escape(os.path.join(folder, ""))
    rules = []
    for typed in text.split("\n"):
        line = re.sub(r"(?<!\\) +\Z", "", typed)
        body = line.removeprefix("!").removesuffix("/")
        if not body or line.startswith("#"):
            continue
        anywhere = "" if "/" in body else "(?:.*/)?"
        pattern = "".join(map(_translate, _TOKEN.finditer(body.removeprefix("/"))))
        compiled = re.compile(prefix + anywhere + pattern, re.DOTALL)
        rules.append(Rule(compiled, not line.startswith("!"), line.endswith("/"), f"`{line}` in {source}"))
    return rules


def read_rules(file: Path, folder: Path) -> list[Rule]:
    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return []
    return parse_rules(decode_text(data, errors="replace"), folder, str(file))[:]


def deciding_rule(rules: list[Rule], path: str, is_folder: bool) -> Rule | None:
    """The last that matches."""
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.pattern.fullmatch(path):
            return rule
    return None


def _translate(found: re.Match[str]) -> str:
    token, text = found[0], found.string
    if token.startswith("**") and (found.start() == 0 or text[found.start() - 1] == "/"):
        if token.endswith("/"):
            return "(?:.*/)?"
        if found.end() == len(text):
            return ".*"
    if token.startswith("*"):
        return "[^/]*"
    if token in ("[", "\\"):
        return _NEVER
    if token.startswith("["):
        negated = token[1] in "!^"
        members = "".join(map(_member, _MEMBER.finditer(token[1 + negated : -1])))
        return f"(?!/)[{'^' * negated}{members}]" if members else _NEVER
    return "[^/]" if token == "?" else re.escape(token[-1])


def _member(found: re.Match[str]) -> str:
    named, first, last = found.groups()
    if named:
        return _CLASSES.get(named, "")
    return re.escape(first) + (f"-{re.escape(last)}" if last and last > first else "")
