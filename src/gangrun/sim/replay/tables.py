"""Tables in text files, as programs export them and as spreadsheets save them again."""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gangrun.model.errors import InvalidError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_UNKNOWN = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_NO_DATA = re.compile(r"#(?!\d|N/A)|```|(?:(?:grand |sub)?totals?|sum|average):?$", re.IGNORECASE)
_PLAIN_FRACTION = re.compile(r"(?<![\w.])(?:(?:0|\d{4,})\.\d+|\d+\.(?:\d\d?|\d{4,}))(?![\w.])")
_LARGEST = 1e12


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # Only names can be affected, and they need only stay distinct.
    if "\0" in text:
        raise InvalidError(f"{path} is not a text file: save it as CSV.")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    decimal_points: bool = False
    """The file shows that it writes fractions with a point."""

    def text(self, column: str) -> str | None:
        value = self.cells.get(column, "")
        return None if value.lower() in _UNKNOWN else value

    def optional_number(self, column: str) -> float | None:
        value = self.text(column)
        if value is None:
            return None
        plain = value if value.isdecimal() else self._plain(column, value)
        try:
            number = float(plain)
        except ValueError:
            raise self.error(f"{column} is {value[:40]!r}: write a plain number, such as 3600") from None
        if not 0 <= number <= _LARGEST:
            raise self.error(f"{column} is {value[:40]}: it must be between 0 and {_LARGEST:g}")
        return number

    def number(self, column: str) -> float:
        number = self.optional_number(column)
        if number is None:
            raise self.error(f"{column} has no value: fill it in, or remove the line")
        return number

    def error(self, problem: str) -> InvalidError:
        return InvalidError(f"{self.path}, line {self.line}: {problem}.")

    def _plain(self, column: str, value: str) -> str:
        if self.decimal_points and re.fullmatch(r"\d+\.\d+", value):
            return value
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", value):
            whole = re.sub(r"\D", "", value)
            raise self.error(
                f"{column} is {value}, which could be {whole} or about {value[:-4]}: "
                "write whole numbers, with no thousands separators"
            )
        if re.fullmatch(r"[1-9]\d{0,2}([ ,.'\u2019\xa0\u202f])\d{3}(\1\d{3})*", value):
            return re.sub(r"\D", "", value)
        return value.replace(",", ".")


def rows(path: Path, text: str, required: tuple[str, ...]) -> Iterator[Row]:
    """The rows under the first line that names the required columns, in any order and case."""
    lines = text.split("\n")
    start, delimiter, names = _find_header(path, lines, required)
    body = io.StringIO("\n".join(lines[start + 1 :]))
    decimal_points = bool(_PLAIN_FRACTION.search(body.getvalue()))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for record in reader:
            cells = [_cell(cell) for cell in record]
            line = start + 1 + reader.line_num
            if not any(cells) or _NO_DATA.match(cells[0]):
                continue
            if all(_name(cell) == name for cell, name in zip(cells, names, strict=False)):
                continue  # The header again, in files that were joined.
            row = Row(path, line, dict(zip(names, cells, strict=False)), decimal_points)
            if any(cells[len(names) :]):
                raise row.error(f"there are more fields than columns: put quotes around any {delimiter!r}")
            yield row
    except csv.Error as error:
        raise InvalidError(
            f"{path}, line {start + 1 + reader.line_num}: {error}; check its quotes."
        ) from None


def _find_header(path: Path, lines: list[str], required: tuple[str, ...]) -> tuple[int, str, list[str]]:
    nearest: list[str] = list(required)
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [_name(cell) for cell in cells]
            missing = [name for name in required if name not in names]
            if not missing:
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise InvalidError(f"{path} has two columns named {twice[0]}: keep one.")
                return index, delimiter, names
            nearest = min(nearest, missing, key=len)
    raise InvalidError(f"{path} has no column {nearest[0]}: its header must name {', '.join(required)}.")


def _cell(cell: str) -> str:
    """Without the marks by which spreadsheets keep a number as text."""
    cell = cell.strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.removeprefix("'")


def _name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")
