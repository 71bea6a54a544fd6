"""For jobs in tests: a resumable training loop with no training in it.

It runs until the file named by its first argument exists, and saves every N steps if a second gives N.
"""

import os
import sys
import time

from lockstep import Lockstep

import gangrun

me, gang = gangrun.info(), Lockstep()
saved = gangrun.last_checkpoint()
step = saved.step + 1 if saved else 0
save_every = int(sys.argv[2]) if len(sys.argv) > 2 else None
print(f"attempt {me.attempt} of {me.world_size} from step {step}, pid {os.getpid()}")
while not gang.barrier(os.path.exists(sys.argv[1])):
    time.sleep(0.02)
    stop = gangrun.should_stop()
    if stop or (save_every and step % save_every == 0):
        with gangrun.checkpoint(step) as folder:
            (folder / f"rank-{me.rank}").write_text(str(step))
    if stop:
        print(f"stopped at step {step}")
        sys.exit()
    if step == (saved.step if saved else 0) + 3:
        print(f"attempt {me.attempt} is under way")
    step += 1
print("finished")
