"""Gangs as Ray tasks in a placement group. With an order as its argument it is a job's entry point.

With none it is a connected client: each line of input orders gangs, and is answered with the time of the
first submit.
"""

import json
import subprocess
import sys
import time

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_cpus=1)
def rank(command):
    subprocess.run(command, check=True)


def run(command, nodes, amount):
    if nodes == 1:
        ray.get([rank.remote(command) for _ in range(amount)])
        return
    for _ in range(amount):
        group = ray.util.placement_group([{"CPU": 1}] * nodes, strategy="STRICT_SPREAD")
        places = [PlacementGroupSchedulingStrategy(group, index) for index in range(nodes)]
        ray.get([rank.options(scheduling_strategy=place).remote(command) for place in places])
        ray.util.remove_placement_group(group)


ray.init(address="auto", log_to_driver=False)
if sys.argv[1:]:
    run(*json.loads(sys.argv[1]))
else:
    for line in sys.stdin:
        began = time.time()
        run(*json.loads(line))
        print(began, flush=True)
