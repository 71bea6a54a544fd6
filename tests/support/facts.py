"""For jobs in tests: all that a rank can tell about how it was started."""

import gc
import json
import os
import signal
import sys
import time

import gangrun

_C_LIBRARYS_OWN_SIGNALS = 0b11 << 31


def read(name):
    with open(f"/proc/self/{name}") as file:
        return file.read()


def of_the_process():
    main = sys.modules["__main__"]
    status = dict(line.split(":\t", 1) for line in read("status").splitlines() if ":\t" in line)
    descriptors = {name: os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    return {
        "argv": [
            sys.argv,
            getattr(sys, "orig_argv", None),
            read("cmdline"),
            sys.executable,
            list(sys.flags),
            sys._xoptions,
        ],
        "main": [getattr(main, "__file__", None), main.__spec__ and main.__spec__.name, sorted(vars(main))],
        "collector": [gc.isenabled(), gc.get_threshold()],
        "paths": [sys.path[:], os.getcwd()],
        "stack": [frame.f_code.co_name for frame in _frames()],
        "environ": dict(os.environ),
        "environ in /proc": dict(
            entry.split("=", 1) for entry in read("environ").split("\0") if entry.strip("=")
        ),
        "signals": [
            [str(signal.getsignal(number)) for number in signal.valid_signals()],
            [int(status[mask], 16) & ~_C_LIBRARYS_OWN_SIGNALS for mask in ("SigBlk", "SigIgn")],
            os.getsid(0) == os.getpid(),
        ],
        "streams": [
            [stream.encoding, stream.seekable(), stream.isatty(), stream.write_through]
            for stream in (sys.stdin, sys.stdout, sys.stderr)
        ],
        "descriptors": sorted(os.path.basename(target).partition(":")[0] for target in descriptors.values()),
        "priority": [os.nice(0), os.sched_getscheduler(0), read("oom_score_adj"), _session_nice()],
        "account": [status["Uid"], status["Gid"], status["Groups"], status["Umask"], read("cgroup")],
        "torch in sight": "torch" in sys.modules,
    }


def tell(**facts):
    print("facts", json.dumps({"pid": os.getpid(), "parent": os.getppid(), **facts}))


def train():
    """Until it is stopped, or told what else to do in a file. In containers, pids repeat."""
    orders = "{ORDERS}/{GANG_JOB_ID}-{GANG_ATTEMPT}-".format_map(os.environ) + str(os.getpid())
    while not os.path.exists(orders):
        gangrun.log({"loss": 1})
        time.sleep(0.2)
    with open(orders) as file:
        exec(file.read(), {"os": os, "sys": sys, "time": time})


def _frames():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame


def _session_nice():
    return read("autogroup").split()[-1] if os.path.exists("/proc/self/autogroup") else None
