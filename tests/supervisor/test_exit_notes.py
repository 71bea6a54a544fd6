"""A failure is more than an exit status."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from support.cluster import job_processes

from gangrun.agent.setup import inject_runtime
from gangrun.agent.websocket import short_path

THREAD = "threading.Thread(target=time.sleep, args=[600]).start()"
SCRIPT = """
import atexit, multiprocessing, os, subprocess, sys, threading, time, traceback
if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
{}
else:
    time.sleep(600)
"""


def submit(cluster, lines, *words, wait_s=0.2):
    """The last rank runs the lines, and the others wait for it."""
    cluster.write("train.py", SCRIPT.format("\n".join(f"    {line}" for line in lines)))
    return cluster.submit("--retries", 0, "--env", f"GANG_EXIT_WAIT_S={wait_s}", *(words or ["train.py"]))


def notes(cluster, job):
    return [line["text"] for line in cluster.get(f"/v1/jobs/{job}/logs")["lines"] if line["rank"] is None]


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (THREAD, ["-N", 2, "train.py"]),
        ("atexit.register(time.sleep, 600)", ["python", "-m", "train"]),
        (
            "multiprocessing.Process(target=time.sleep, args=[600]).start()",
            ["bash", "-c", "set -o pipefail; python train.py | cat"],
        ),
        (f"{THREAD}; sys.excepthook = lambda *_: None", ["sh", "-c", "python train.py || exit 3"]),
        pytest.param(THREAD, ["--procs", 2, "torchrun", "train.py"], marks=pytest.mark.slow),
        pytest.param(THREAD, ["torchrun", "train.py"], marks=pytest.mark.slow),
    ],
)
def test_an_uncaught_exception_ends_the_attempt_although_the_process_stays(trio, before, words):
    job = submit(trio, [before, "raise ValueError('loss is not finite')"], *words)

    view = trio.wait_for_end(job, "failed")

    cause, last_rank = view["cause"], view["attempts"][0]["world_size"] - 1
    assert (cause["rank"], cause["message"]) == (last_rank, "ValueError: loss is not finite")
    assert (cause["exit_code"], cause["guess"]) == (1, False)
    assert any("GANG_EXIT_WAIT_S" in note for note in notes(trio, job))
    assert not job_processes(trio.root)


@pytest.mark.parametrize("exiting", ["sys.exit(3)", "raise SystemExit(3)"])
def test_so_does_an_exit_with_its_status(trio, exiting):
    cause = trio.wait_for_end(submit(trio, [THREAD, "print('no data')", exiting]), "failed")["cause"]

    assert (cause["message"], cause["exit_code"]) == ("exited with status 3 after printing: no data", 3)


def test_clean_up_that_ends_within_the_wait_is_not_cut_short(trio):
    upload = "threading.Thread(target=lambda: (time.sleep(1), print('uploaded'))).start()"

    job = submit(trio, [upload, "1 / 0"], wait_s="soon")

    assert trio.wait_for_end(job, "failed")["cause"]["exception"] == "ZeroDivisionError"
    assert "uploaded" in trio.texts(job)
    assert any("must be a number of seconds" in note for note in notes(trio, job))


LOST_PEER = "RuntimeError('[gloo/transport/tcp/pair.cc:553] Connection closed by peer')"


@pytest.mark.parametrize(
    ("removes_handler", "raised", "unloads"),
    [
        (True, LOST_PEER, False),
        (True, "type('SIGTERMException', (SystemExit,), {})()", False),
        (False, LOST_PEER, True),
        (True, "SystemExit(0)", True),
        (True, "SystemExit(143)", True),
    ],
)
def test_a_peer_finishes_its_saves_but_unloads_only_if_it_exits_itself_or_keeps_its_handler(
    trio, tmp_path, removes_handler, raised, unloads
):
    """The first two are Lightning's ways to end. Its handler calls a collective, which may raise."""
    script = f"""
import atexit, os, pathlib, signal, threading, time
ready = pathlib.Path({str(tmp_path / "ready")!r})
def save(where):
    time.sleep(0.1)
    print("saved in", where)
class Loaded:
    def __del__(self, write=os.write):
        write(1, b"unloaded\\n")
def handle(*_):
    threading.Thread(target=save, args=["a thread"]).start()
    if {removes_handler}:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print("handled", flush=True)
    raise {raised}
if os.environ["RANK"] == "0":
    loaded = Loaded()
    atexit.register(save, "a hook")
    signal.signal(signal.SIGTERM, handle)
    ready.touch()
    time.sleep(600)
while not ready.exists():
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    trio.write("train.py", script)
    job = trio.submit("--retries", 0, "-N", 2, "train.py")

    cause = trio.wait_for_end(job, "failed")["cause"]

    assert (cause["rank"], cause["guess"]) == (1, False)
    texts = trio.texts(job)
    assert {"saved in a thread", "saved in a hook"} <= set(texts)
    assert (texts.count("handled"), "unloaded" in texts) == (1, unloads)
    assert any("Connection closed by peer" in text for text in texts) == (raised == LOST_PEER)


def test_a_rank_whose_own_exception_is_never_printed_is_blamed_although_sigterm_ends_it(trio, tmp_path):
    script = f"""
import os, pathlib, signal, sys, time
ready = pathlib.Path({str(tmp_path / "ready")!r})
if os.environ["RANK"] == "0":
    sys.excepthook = lambda *_: None
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    try:
        raise ValueError("loss is not finite")
    finally:
        ready.touch()
        while not told:
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
while not ready.exists():
    time.sleep(0.01)
raise {LOST_PEER}
"""
    job = trio.submit("--retries", 0, "-N", 2, trio.write("train.py", script))

    cause = trio.wait_for_end(job, "failed")["cause"]

    assert (cause["rank"], cause["message"], cause["guess"]) == (0, "ValueError: loss is not finite", False)


def test_a_failed_rank_that_is_still_saving_gets_more_time(trio):
    lines = [
        "def save(until=time.monotonic() + 2.5):",
        "    while time.monotonic() < until: open(os.devnull, 'wb').write(bytes(8 << 20)); time.sleep(0.01)",
        "    print('saved')",
        "threading.Thread(target=save).start()",
        "1 / 0",
    ]

    job = submit(trio, lines, wait_s=1)

    assert trio.wait_for_end(job, "failed")["cause"]["exception"] == "ZeroDivisionError"
    assert "saved" in trio.texts(job)


@pytest.mark.parametrize("program", ["sys.executable, '-c', 'import time; time.sleep(3)'", "'sleep', '3'"])
def test_a_failed_script_that_replaces_itself_with_exec_is_not_killed(trio, program):
    lines = [f"argv = [{program}]", "atexit.register(os.execvp, argv[0], argv)", "sys.exit(1)"]

    assert trio.wait_for_end(submit(trio, lines, wait_s=2))["warnings"] == []


def test_exceptions_of_helpers_and_of_earlier_commands_do_not_end_the_attempt(trio):
    trio.write("helper.py", "import threading, time\nthreading.Timer(0.7, print, ['helped']).start()\n1 / 0")
    trio.write("first.py", f"import threading, time\n{THREAD}\n1 / 0")
    lines = [
        "(worker := multiprocessing.Process(target=lambda: 1 / 0)).start(); worker.join()",
        "subprocess.run([sys.executable, 'helper.py'])",
        "try: sys.exit(1)",
        "except SystemExit: threading.Timer(0.7, print, ['done']).start()",
    ]

    job = submit(trio, lines, "sh", "-c", "python first.py; python train.py")

    assert trio.wait_for_end(job)["warnings"] == []
    assert {"helped", "done"} <= set(trio.texts(job))


def test_an_exception_that_was_never_printed_is_masked(trio):
    lines = ["sys.excepthook = lambda *_: None", "raise KeyError(os.environ['API_KEY'])"]
    trio.write("train.py", SCRIPT.format("\n".join(f"    {line}" for line in lines)))

    job = trio.submit("--retries", 0, "--secret", "API_KEY", "train.py", env={"API_KEY": "sesame-1234"})

    cause = trio.wait_for_end(job, "failed")["cause"]
    assert cause["message"] == "KeyError: '***'"
    assert "sesame" not in cause["detail"]


@pytest.mark.parametrize("printing", ["traceback.print_exc()", "print(error, file=sys.stderr)"])
def test_a_long_exception_that_is_caught_and_printed_as_hydra_does_is_the_cause(trio, printing):
    lines = [
        "try: raise ValueError('bad config\\n' + f'key: {\"x\" * 200}\\n' * 400)",
        "except Exception as error:",
        f"    {printing}",
        "    print('\\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.')",
        "    sys.exit(1)",
    ]

    cause = trio.wait_for_end(submit(trio, lines), "failed")["cause"]

    assert (cause["exception"], cause["message"]) == ("ValueError", "ValueError: bad config")


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        (["{}['label']"], "python train.py; echo all done"),
        (["try: {}['label']", "except Exception: traceback.print_exc()"], "python train.py"),
    ],
)
def test_a_job_that_succeeds_with_a_traceback_at_the_end_says_so(trio, lines, command):
    job = submit(trio, lines, "sh", "-c", command)

    (warning,) = trio.wait_for_end(job)["warnings"]
    assert "KeyError: 'label'" in warning
    assert "KeyError: 'label'" in trio.gang("show", job).stdout
    assert "KeyError: 'label'" in trio.gang("wait", job).stderr
    assert f"has a warning: see `gang show {job}`" in trio.gang("ps").stdout


def test_a_rank_whose_data_server_hangs_up_is_blamed_and_not_the_rank_that_finished(trio):
    trio.write(
        "train.py",
        """
        import os, socket, struct, threading, time
        if os.environ["RANK"] == "1":
            server = socket.create_server(("127.0.0.1", 0))
            link = socket.create_connection(server.getsockname())
            with server.accept()[0] as served:
                served.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            link.recv(1)
        """,
    )

    result = trio.gang("run", "-N", 2, "--retries", 0, "train.py", check=False)

    assert "First to fail: rank 1" in result.stderr
    assert "Cause: ConnectionResetError" in result.stderr
    assert "This verdict is a guess" in result.stderr
    assert "The cause may also be rank 0" in result.stderr


@pytest.fixture
def run_with_hooks(tmp_path):
    """Runs code as a rank's Python, with the test in place of the supervisor. Returns the notes' headings."""
    listener = socket.socket(socket.AF_UNIX)
    with short_path(tmp_path / "exits.sock") as address:
        listener.bind(address)
    listener.listen()
    listener.settimeout(0.02)
    env = {
        "RANK": "0",
        "GANG_RUN_DIR": str(tmp_path),
        "PYTHONPATH": str(inject_runtime.write_runtime(tmp_path)),
    }

    def run(code):
        reports = []
        with subprocess.Popen(
            [sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True
        ) as python:
            while python.poll() is None:
                with suppress(TimeoutError), listener.accept()[0] as link, link.makefile() as note:
                    (event, _, status), *lines = note.readline().split(), *note.readlines()
                    reports += [event, status, *(line.partition(":")[0] for line in lines[-1:])]
            return " ".join(reports), python.stdout.read()

    with listener:
        yield run


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("1 / 0", "uncaught 1 ZeroDivisionError finished 0"),
        ("exit(4)", "exit 4"),
        ("try: sys.exit('no')\nfinally: pass", "exit 1"),
        ("import contextlib\nwith contextlib.nullcontext():\n sys.exit(2)", "exit 2"),
        ("try: 1 / 0\nexcept Exception as error:\n sys.exit(1)", "exit 1 ZeroDivisionError"),
        ("sys.excepthook = lambda *_: sys.exit(5)\n1 / 0", "exit 5"),
        ("raise SystemExit(3)", "exit 3"),
        ("sys.exit(3)", "exit 3"),
        ("import atexit, os; atexit.register(os._exit, 0); 1 / 0", "uncaught 1 ZeroDivisionError"),
        ("raise SystemExit(0)", ""),
        ("try: raise SystemExit(1)\nexcept SystemExit as error: error.code -= 1; raise", ""),
        ("import threading; threading.Thread(target=sys.exit, args=[1]).start()", ""),
        ("import os\nif os.fork() == 0: sys.exit(1)\nos.wait()", ""),
        ("sys.exit()", ""),
        ("try: sys.exit(1)\nexcept SystemExit: pass", ""),
        ("try: sys.exit(1)\nexcept SystemExit: sys.exit(0)", ""),
        ("try: sys.exit(1)\nexcept SystemExit: raise SystemExit(0)", ""),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", ""),
    ],
)
def test_the_interpreter_reports_only_what_ended_its_main_thread(run_with_hooks, code, report):
    assert run_with_hooks(f"import sys\n{code}")[0] == report


def test_the_hooks_import_no_module_from_disk(run_with_hooks):
    listing = (
        "import sys; print(*(name for name, module in sys.modules.items() if hasattr(module, '__file__')))"
    )
    bare = subprocess.run([sys.executable, "-c", listing], env={}, capture_output=True, text=True, check=True)

    assert set(run_with_hooks(listing)[1].split()) - set(bare.stdout.split()) == {"sitecustomize"}
