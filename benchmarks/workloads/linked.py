"""Ranks that fail when one of them is gone, as a collective's do, without torch. Usage: linked.py MARKS"""

import os
import select
import socket
import sys
import time

rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
with open(sys.argv[1], "a") as marks:
    marks.write(f"start {time.time()} {os.getpid()} {rank} {socket.gethostname()}\n")

if rank == 0:
    with socket.create_server(address) as listener:
        links = [listener.accept()[0] for _ in range(size - 1)]
else:
    links = []
    while not links:
        try:
            links.append(socket.create_connection(address))
        except ConnectionRefusedError:
            time.sleep(0.05)
select.select(links, [], [])
raise ConnectionResetError("Connection reset by peer")
