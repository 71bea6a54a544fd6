"""For jobs in tests: ranks that depend on each other as in training, without the seconds that torch costs."""

import socket
import time

import gangrun


class Lockstep:
    def __init__(self):
        me = gangrun.info()
        host, _, port = me.peers[0].rpartition(":")
        if me.rank == 0:
            with socket.create_server((host, int(port))) as listener:
                self._links = [listener.accept()[0] for _ in range(me.world_size - 1)]
        else:
            self._links = [_dial(host, int(port))]
        self._leads = me.rank == 0

    def barrier(self):
        if not self._leads:
            self._links[0].sendall(b".")
        for link in self._links:
            if not link.recv(1):
                raise ConnectionResetError("a peer has gone")
        for link in self._links if self._leads else ():
            link.sendall(b".")


def _dial(host, port):
    while True:
        try:
            return socket.create_connection((host, port))
        except ConnectionRefusedError:
            time.sleep(0.02)
