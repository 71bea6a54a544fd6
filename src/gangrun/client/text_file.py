"""Text files, in the encodings and line ends that editors save them with."""

import codecs
import re
from pathlib import Path

from gangrun.model.errors import InvalidError

_MAX_BYTES = 4 * 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path | str) -> str:
    """A small text file in UTF-8, UTF-16 or UTF-32, with its line ends made `\\n`."""
    if "\0" in str(path):
        raise InvalidError(f"{str(path)!r} is no file's name: it holds a NUL character.")
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"Cannot read {path}: {(error.strerror or str(error)).lower()}.") from None
    if len(data) > _MAX_BYTES:
        raise InvalidError(f"{path} is too large to be a file of settings: check the path.")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidError(
            f"{path}, line {line}, is not {error.encoding.upper()}: save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InvalidError(f"{path} is not a text file: save it as UTF-8.")
    return text


def decode_text(data: bytes, errors: str = "strict") -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    text = data.decode(encoding, errors)
    # A DOS end-of-file mark survives `copy a+b` on Windows.
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def is_utf8(text: str) -> bool:
    """Python keeps the stray bytes of file names and variables as surrogates, which JSON cannot carry."""
    return text.isascii() or re.search("[\ud800-\udfff]", text) is None
