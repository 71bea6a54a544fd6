"""A real PostgreSQL on loopback, made for the tests and thrown away."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from support.waiting import need, until


def _programs():
    installed = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])
    )
    initdb = installed[-1] if installed else shutil.which("initdb")
    need(initdb, "PostgreSQL")
    return Path(initdb).resolve().parent


class Postgres:
    def __init__(self):
        self._programs = _programs()
        self._names = (f"gang{number}" for number in itertools.count())
        self._account = {}
        if os.geteuid() == 0:  # which PostgreSQL refuses to be
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="gang-postgres-"))
        if self._account:
            os.chown(self._folder, self._account["user"], self._account["group"])
        initdb = [self._programs / "initdb", "-D", "data", "-U", "owner", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run(
            [*initdb, "--no-locale"], cwd=self._folder, capture_output=True, check=True, **self._account
        )
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.start()
        self.run("CREATE ROLE gang LOGIN")
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        import psycopg

        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        settings |= {"fsync": "off", "shared_buffers": "32MB"}
        options = [f"--{name}={value}" for name, value in settings.items()]
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [self._programs / "postgres", "-D", "data", *options],
                cwd=self._folder,
                stdout=output,
                stderr=output,
                **self._account,
            )

        def answers():
            assert self._process.poll() is None, log.read_text()
            with suppress(psycopg.OperationalError):
                return self.run("SELECT 1")

        until(answers, "PostgreSQL to start")

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        """Returns its URL, for a role that owns it and has no other rights."""
        name = next(self._names)
        self.run(f"CREATE DATABASE {name} OWNER gang")
        return f"postgresql://gang@127.0.0.1:{self.port}/{name}"

    def run(self, statement, url=None):
        import psycopg

        url = url or f"postgresql://owner@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None
