"""A gang that adds up its step numbers. The sum is right only if every resume was."""

import time

from lockstep import Lockstep

import gangrun

STEPS = 40
me, gang = gangrun.info(), Lockstep()
saved = gangrun.last_checkpoint()
total = int((saved.path / "total").read_text()) if saved else 0
for step in range(saved.step + 1 if saved else 0, STEPS):
    gang.barrier()
    time.sleep(0.02)
    total += step
    gangrun.log({"total": total}, step=step)
    stop = gangrun.should_stop()
    if stop or step % 10 == 0:
        with gangrun.checkpoint(step) as folder:
            if me.rank == 0:
                (folder / "total").write_text(str(total))
    if stop:
        break
else:
    print("right" if total == sum(range(STEPS)) else f"wrong: {total}")
