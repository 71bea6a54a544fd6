"""Watching the keepers of the next nodes in a gang.

An agent's silence says nothing of its ranks, which train on without it. But if a keeper that has answered
here hangs up with no farewell, and its machine then says that nothing listens on its port, the run there is
dead, and the server need not wait to see whether the agent returns.
"""

import asyncio
import socket
from collections.abc import Callable

from gangrun.keeper.beacon import FAREWELL
from gangrun.model.job import Layout, Seat
from gangrun.model.wire import RunId

_WATCHED = 2
_DIAL_S = 5.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 30.0


def beacon_of(run: RunId, layout: Layout, node_rank: int) -> tuple[str, int, str] | None:
    """The address, port and greeting for a node's keeper; None if nobody would watch."""
    seat = layout.seats[node_rank]
    if len(layout.seats) == 1 or not seat.beacon_port:
        return None
    return seat.address, seat.beacon_port, _greeting(run, seat)


def _greeting(run: RunId, seat: Seat) -> str:
    return f"gangrun {run.job} {run.attempt} {seat.node}\n"


class Witness:
    def __init__(self, run: RunId, node_rank: int, changed: Callable[[], None]) -> None:
        self._run, self._node_rank, self._changed = run, node_rank, changed
        self._watching: list[asyncio.Task[None]] | None = None
        self.vanished: list[str] = []

    def watch(self, layout: Layout) -> None:
        if self._watching is None:
            following = layout.seats[self._node_rank + 1 :] + layout.seats[: self._node_rank]
            seats = [seat for seat in following[:_WATCHED] if seat.beacon_port]
            self._watching = [asyncio.create_task(self._watch(seat)) for seat in seats]

    def close(self) -> None:
        for task in self._watching or ():
            task.cancel()
        self._watching = []

    async def _watch(self, seat: Seat) -> None:
        greeting, pause_s, just_seen = _greeting(self._run, seat).encode(), _FIRST_PAUSE_S, 0
        while True:
            await asyncio.sleep(0.01 if just_seen else pause_s)
            try:
                heard = await _listen_to(seat, len(greeting) + len(FAREWELL))
            except ConnectionRefusedError:
                if just_seen:
                    self.vanished.append(seat.node)
                    self._changed()
                    return
                heard = b""
            except OSError:
                heard = b""
            if heard == greeting + FAREWELL:
                return
            # A dying process closes its sockets one by one, so the next dial may still get through.
            just_seen = 3 if heard == greeting else max(0, just_seen - 1)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


async def _listen_to(seat: Seat, most: int) -> bytes:
    """All that it says before the connection ends."""
    loop, heard = asyncio.get_running_loop(), b""
    with socket.socket(socket.AF_INET6 if ":" in seat.address else socket.AF_INET) as link:
        link.setblocking(False)
        # Probes keep firewalls from forgetting it, and learn of a reboot.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        async with asyncio.timeout(_DIAL_S):
            await loop.sock_connect(link, (seat.address, seat.beacon_port))
        try:
            while len(heard) < most and (part := await loop.sock_recv(link, most - len(heard))):
                heard += part
        except ConnectionResetError:
            pass
    return heard
