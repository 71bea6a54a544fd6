"""TOML and YAML files, as people save them.

YAML 1.1 guesses types: `2:8` is 128, `no` is false and `010` is 8. Here a scalar becomes a number or a
boolean only if it would print back as it was typed, so nothing is ever misread.
"""

import datetime
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from gangrun.client.text_file import read_text
from gangrun.model.errors import InvalidError

_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_mapping(path: Path | str, *, as_text: bool = False) -> dict[str, Any]:
    """The file's top-level table. With `as_text`, every scalar is a string, or None if left empty."""
    text = read_text(path)
    if text.lstrip().startswith("```"):
        raise InvalidError(f"{path} begins with a Markdown fence: remove the ``` lines.")
    suffix = Path(path).suffix.lower()
    looks_like_toml = re.search(r"""^(\[[\w."' -]+\]|[\w."'-]+[ \t]*=)""", text, re.MULTILINE)
    is_toml = suffix == ".toml" or (suffix not in (".yaml", ".yml", ".json") and looks_like_toml)
    try:
        value = _read_toml(text, as_text) if is_toml else _read_yaml(text, as_text)
    except InvalidError as error:
        # It looks like a space, so the parser's own complaint would baffle.
        if "not valid" in str(error) and (
            pasted := re.search(r"(?m)(^[ ]*|[:=] *|[\w-](?=\xa0+[:=]))\xa0", text)
        ):
            line = text.count("\n", 0, pasted.end()) + 1
            raise InvalidError(f"{path}, line {line}, has a no-break space: retype the space.") from None
        raise InvalidError(f"{path}, {error}") from None
    except RecursionError:
        raise InvalidError(f"{path} is nested too deeply, or refers to itself: flatten it.") from None
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InvalidError(f"{path} must hold `key: value` lines (YAML) or `key = value` lines (.toml).")
    return value


def _read_toml(text: str, as_text: bool) -> Any:
    parse_float: Callable[[str], Any] = str if as_text else float
    try:
        return _plain_toml(tomllib.loads(text, parse_float=parse_float), as_text)
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.search(r"line (\d+)", place)
        lines = text.rstrip("\n").split("\n")
        number = min(int(found[1]), len(lines)) if found else len(lines)
        line = lines[number - 1].strip()
        if problem.startswith(("Cannot overwrite", "Cannot declare")):
            key = line.partition("=")[0].strip()
            raise InvalidError(f"line {number}: {key} is given twice: keep one.") from None
        raise InvalidError(
            f"line {number}, is not valid TOML ({problem[:1].lower()}{problem[1:]}): {line[:80]!r}; "
            'write key = "value", with straight quotes around text such as "2:8" or "8G".'
        ) from None


def _plain_toml(value: Any, as_text: bool) -> Any:
    if isinstance(value, dict):
        return {key: _plain_toml(item, as_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_toml(item, as_text) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if as_text and isinstance(value, int):
        return str(value).lower()
    return value


def _read_yaml(text: str, as_text: bool) -> Any:
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        way_out = "indent with spaces" if "'\\t'" in str(error) else "check its indentation and quotes"
        raise InvalidError(
            f"line {mark.line + 1 if mark else 1}, is not valid YAML ({error.problem}): {way_out}."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InvalidError(f"line {line}, holds a control character: remove it.") from None
    documents = [node for node in documents if node.value != ""]
    if len(documents) > 1:
        raise InvalidError(f"line {documents[1].start_mark.line + 1}, begins a second document: keep one.")
    return _YamlValues(as_text).build(documents[0]) if documents else None


def _whole_characters(node: yaml.ScalarNode) -> str:
    """JSON writes an emoji as two escapes, which YAML leaves as two halves."""
    try:
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeError:
        raise InvalidError(f"line {node.start_mark.line + 1}, escapes half a character: retype it.") from None


class _YamlValues:
    def __init__(self, as_text: bool) -> None:
        self._as_text = as_text
        self._built: dict[int, Any] = {}  # An alias is built once, however often it is used.

    def build(self, node: yaml.Node) -> Any:
        if id(node) not in self._built:
            self._built[id(node)] = self._build(node)
        return self._built[id(node)]

    def _build(self, node: yaml.Node) -> Any:
        if node.tag.startswith("!"):
            raise InvalidError(f"line {node.start_mark.line + 1}: put quotes around {node.tag}.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.ScalarNode):
            return _whole_characters(node) if node.style else self._scalar(node.value)
        return [self.build(item) for item in node.value]

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidError(f"line {line}: put quotes around text that holds braces or brackets.")
            built = self.build(value)
            if key.tag == _MERGE_TAG:
                for source in built if isinstance(built, list) else [built]:
                    if not isinstance(source, dict):
                        raise InvalidError(f"line {line}: << must be followed by a mapping.")
                    merged = source | merged
            elif key.value in own:
                raise InvalidError(f"line {line}: {key.value} is given twice: keep one.")
            else:
                own[_whole_characters(key)] = built
        return merged | own

    def _scalar(self, text: str) -> Any:
        if text == "":
            return None
        if self._as_text:
            return text
        if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
            return int(text)
        if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text:
            return float(text)
        return {"true": True, "false": False, "null": None, "~": None}.get(text, text)
