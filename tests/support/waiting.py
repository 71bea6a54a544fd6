"""Waiting on conditions."""

import os
import time

import pytest

PATIENCE_S = 120


def until(condition, what="the condition", timeout=PATIENCE_S):
    """Returns the condition's first true value. `what` may be a function, called only on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Waited {timeout} s in vain for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


def need(present, what):
    """A missing component skips a test on a developer's machine, and fails it in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {what}.")
