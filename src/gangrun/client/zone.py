"""The caller's time zone, which a time window is read in."""

import os
import time
import zoneinfo
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gangrun.model.window import with_zone


def zoned_window(text: str) -> str:
    return with_zone(text, local_zone(os.environ))


def local_zone(environ: Mapping[str, str]) -> str:
    """Its name, such as `Europe/Paris`; failing that, its present offset."""
    for name in _candidates(environ):
        with suppress(ValueError, OSError, zoneinfo.ZoneInfoNotFoundError):
            return zoneinfo.ZoneInfo(name.rpartition("zoneinfo/")[2]).key
    hours = round(time.localtime().tm_gmtoff / 3600)
    return f"Etc/GMT{-hours:+d}" if hours else "UTC"  # These names have their sign reversed.


def _candidates(environ: Mapping[str, str]) -> Iterator[str]:
    if "TZ" in environ:
        name = environ["TZ"].removeprefix(":")
        yield os.path.realpath(name) if name.startswith("/") else name
        return
    yield os.path.realpath("/etc/localtime")
    with suppress(OSError):
        yield Path("/etc/timezone").read_text().strip()
