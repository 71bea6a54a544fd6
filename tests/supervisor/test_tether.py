"""A supervisor that was started ahead must not outlive its agent."""

import socket
import subprocess
import sys

from support.waiting import PATIENCE_S


def test_it_ends_if_the_agent_tethered_it_and_died_before_it_had_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("keeper.sock")
        listener.listen()
        with socket.socket(socket.AF_UNIX) as agent:
            agent.connect("keeper.sock")
            agent.sendall(b'{"do": "tether"}\n')

        code = "from gangrun.supervisor.main import main; main()"
        argv = [sys.executable, "-c", code, str(listener.fileno())]
        subprocess.run(argv, pass_fds=[listener.fileno()], timeout=PATIENCE_S, check=True)

    assert b'"done": true' in (tmp_path / "status").read_bytes()
