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

    def barrier(self, flag=False):
        """Returns rank 0's flag, on every rank."""
        word = bytes([flag])
        if not self._leads:
            self._links[0].sendall(word)
            return _receive(self._links[0]) == b"\x01"
        for link in self._links:
            _receive(link)
        for link in self._links:
            link.sendall(word)
        return flag


def _receive(link):
    if word := link.recv(1):
        return word
    raise ConnectionResetError("a peer has gone")


def _dial(host, port):
    while True:
        try:
            return socket.create_connection((host, port))
        except ConnectionRefusedError:
            time.sleep(0.02)
