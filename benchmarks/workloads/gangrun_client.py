"""A connected client. Each line of input orders jobs, and is answered with the time of the first submit."""

import json
import sys
import time

import gangrun

client = gangrun.Client()
client.nodes()
for line in sys.stdin:
    command, nodes, amount = json.loads(line)
    began = time.time()
    for _ in range(amount):
        client.run(command, nodes=nodes)
    print(began, flush=True)
