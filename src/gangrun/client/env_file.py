"""Variables for a job: `NAME[=VALUE]` words, and files in the usual `.env` form."""

import re
from collections.abc import Mapping
from pathlib import Path

from gangrun.client.text_file import read_text
from gangrun.model.errors import InvalidError

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_BLANK = r"[^\S\n]*"
_NOTHING = re.compile(rf"{_BLANK}(?:#.*)?(?:\n|\Z)")
_START = re.compile(rf"{_BLANK}(?:export[^\S\n]+)?({_NAME})(?:{_BLANK}(=))?")
_QUOTED = re.compile(rf"""{_BLANK}(?:'([^']*)'|"((?:[^"\\]|\\.)*)")""", re.DOTALL)
_ESCAPES = {"n": "\n", "\n": "", '"': '"', "\\": "\\", "$": "$", "`": "`"}


def variable(name: str, value: str | None, environ: Mapping[str, str]) -> str:
    """Its value: the one given, or else the caller's own."""
    if not re.fullmatch(_NAME, name):
        raise InvalidError(f"{name[:40]!r} is not a variable's name: write NAME or NAME=VALUE.")
    if value is not None:
        return value
    if name not in environ:
        raise InvalidError(f"{name} is not set here: export it, or write {name}=VALUE.")
    return environ[name]


def read_env_file(path: Path | str, environ: Mapping[str, str]) -> dict[str, str]:
    """Nothing is expanded: `$HOME` stays as typed. Errors never quote a value, which may be a secret."""
    text = read_text(path)
    found: dict[str, str] = {}
    position = 0
    while position < len(text):
        if nothing := _NOTHING.match(text, position):
            position = nothing.end()
            continue
        try:
            name, value, end = _assignment(text, position)
            found[name] = variable(name, value, environ)
        except InvalidError as error:
            line = text.count("\n", 0, position) + 1
            raise InvalidError(f"{path}, line {line}: {error}") from None
        position = end
    return found


def _assignment(text: str, position: int) -> tuple[str, str | None, int]:
    """The name, the value if there is one, and where the next line begins."""
    start = _START.match(text, position)
    if start and not start[2] and (end := _NOTHING.match(text, start.end())):
        return start[1], None, end.end()
    if start is None or not start[2]:
        raise InvalidError("write NAME=VALUE, or begin a comment with #.")
    name = start[1]
    if (quoted := _QUOTED.match(text, start.end())) and (end := _NOTHING.match(text, quoted.end())):
        if quoted[1] is not None:
            return name, quoted[1], end.end()
        value = re.sub(r"(?s)\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), quoted[2])
        return name, value, end.end()
    rest = text[start.end() :].partition("\n")[0]
    value = re.split(r"\s#", rest)[0].strip()
    if value.startswith(("'", '"')):
        raise InvalidError(f"the quotes around {name}'s value do not close at its end: mend them.")
    if value.startswith(("\u2018", "\u201c")):
        raise InvalidError(f"{name}'s value is in curly quotes: use straight ones.")
    return name, value, start.end() + len(rest) + 1
