"""Starts a warm parent as the job's account, from a plan on standard input."""

import json
import os
import sys

from gangrun.keeper.becoming import become


def main() -> None:
    """Started in the parent's folder, perhaps with whom to become."""
    if len(sys.argv) > 2:
        become(sys.argv[2])
    plan = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    # Python looks only once at what its streams are, and a rank's are pipes. The parent reopens its log.
    _, pipe = os.pipe()
    for number in (1, 2):
        os.dup2(pipe, number)
    os.chdir(plan["cwd"])
    os.execve(plan["argv"][0], plan["argv"], plan["env"])
