"""The program that `gang check` runs on every rank. It only measures; the client judges."""

from __future__ import annotations

import json
import sys

MARK = "measured "
"""Starts each line of output that holds a measurement, as JSON."""


def record(kind: str, **fields: object) -> None:
    sys.stdout.write(f"{MARK}{json.dumps({'type': kind, **fields})}\n")
    sys.stdout.flush()
