import pytest
from server.harness import ServerProcess


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared-server")
    running = ServerProcess(folder / "data", folder / "output", "--max-snapshot", "1M").start()
    yield running
    running.kill()


@pytest.fixture
def server(shared_server):
    """Shared between tests, none of which may make it log a traceback."""
    logged = shared_server.output.stat().st_size
    yield shared_server
    while shared_server.agents:
        shared_server.agents.pop().close()
    assert "Traceback" not in shared_server.output.read_bytes()[logged:].decode()


@pytest.fixture
def start_server(tmp_path):
    started = []

    def start(*options, data=None, **where):
        name = f"server-{len(started)}"
        started.append(ServerProcess(data or tmp_path / name, tmp_path / f"{name}.out", *options, **where))
        return started[-1].start()

    yield start
    for running in started:
        running.kill()
