"""How many samples a trial takes."""

import time

_FOR_THREE_S = 35
_FOR_MORE_S = 12
_FOR_EXTRA_S = 5
_EXTRA = 3


def turns(options):
    """Counts up to `--repeats`: less far if the turns are slow, and three times as far if they are quick."""
    began = time.monotonic()
    for turn in range(_EXTRA * options.repeats):
        allowed_s = _FOR_EXTRA_S if turn >= options.repeats else _FOR_THREE_S if turn < 3 else _FOR_MORE_S
        if time.monotonic() - began > allowed_s:
            return
        yield turn
