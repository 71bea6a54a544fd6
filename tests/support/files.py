"""Reading folders while the server or an agent deletes from them.

`Path.glob` and `Path.rglob` raise an error if a folder is deleted before they have listed it.
"""

import glob
import os
from contextlib import suppress
from pathlib import Path


def matching(folder, pattern):
    names = glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    return [folder / name for name in names]


def files_under(folder):
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def read_each(paths):
    """Yields the path and the bytes of each file that still exists."""
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file():
                yield path, path.read_bytes()


def stat_each(paths):
    """Yields the path and the status of each file or folder that still exists."""
    for path in paths:
        with suppress(FileNotFoundError):
            yield path, path.stat()


def files_with(folder, text):
    return [path for path, content in read_each(files_under(folder)) if text.encode() in content]
