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


def files_in(folder):
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def contents(paths):
    """Yields the path and the bytes of each that is still a file."""
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file():
                yield path, path.read_bytes()


def files_with(folder, text):
    return [path for path, content in contents(files_in(folder)) if text.encode() in content]
