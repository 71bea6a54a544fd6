"""Chooses how often to take a snapshot, copy one to a peer and write a checkpoint, by what each costs.

Each happens at the multiples of its interval. Each rank proposes intervals, and the server gives all ranks
the longest, from a step that is still some way off. A rank that hears too late may lack a snapshot that the
others have. Intervals are powers of two, so they soon share one again.
"""

from __future__ import annotations

import math
import time
from collections import deque
from typing import NamedTuple

_SNAPSHOT_SHARE = 0.018
_COPY_SHARE = 0.003
_SAVE_SHARE = 0.003
"""The most of the training time that each may cost. The rest of 3% is for the wait for the slowest rank."""
_COPY_S, _COPY_BYTES_PER_S = 0.001, 5e8
_SAVE_S, _SAVE_BYTES_PER_S = 0.03, 1e8
"""CPU time on all machines together: a fixed part, and a rate."""
_LONGEST_SAVE_INTERVAL_S = 900.0
_IDLE_FACTOR = 3
"""Background work is spaced at least this many times its own duration."""
_REVIEW_S = 0.25
_SAMPLES = 7
_STEPS_BEFORE_PROPOSING = 3
_NOTICE_S, _NOTICE_STEPS = 1.0, 3
"""How far ahead new intervals begin, so that all ranks have them by then."""
_PATIENCE_S = 30.0
"""With no answer for this long, a rank follows its own proposals."""
_FIRST_COPY_INTERVAL = 16
_LONG_STEP_S = 120.0
"""Until the ranks have agreed, each step that takes this long is saved. It may be a whole epoch."""
_CHEAP_S = 0.005
LONGEST_INTERVAL = 2**40


class Intervals(NamedTuple):
    """In steps."""

    snapshot: int
    copy: int
    save: int


class Schedule:
    """Measures one rank's costs, and holds the intervals that are in force."""

    def __init__(self, snapshot_every: int | None, save_every: int | None) -> None:
        self._snapshot_every, self._save_every = snapshot_every, save_every
        unit = snapshot_every or 1
        copy = min(unit * _FIRST_COPY_INTERVAL, LONGEST_INTERVAL)
        self._intervals = Intervals(unit, copy, save_every or LONGEST_INTERVAL)
        self._agreed: deque[tuple[int, Intervals]] = deque()
        self._alone_from: float | None = None
        self.proposed: Intervals | None = None
        self.notice_steps = _NOTICE_STEPS
        self.copy_s = self.save_s = 0.0
        """How long the last copy to a peer and the last checkpoint took."""
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._node_bytes, self._on_gpu = 0, False
        self._step_s, self._shortest_step_s = 0.0, math.inf
        self._steps, self._training_s, self._all_steps = 0, 0.0, 0
        self._next_review = 0.0

    def agree(self, intervals: Intervals, from_step: int) -> None:
        self._agreed.append((from_step, intervals))
        self._alone_from = math.inf

    def intervals_at(self, step: int) -> Intervals:
        while self._agreed and self._agreed[0][0] <= step:
            self._intervals = self._agreed.popleft()[1]
        if self._intervals.save == LONGEST_INTERVAL and self._shortest_step_s >= _LONG_STEP_S:
            return self._intervals._replace(save=self._intervals.snapshot)
        return self._intervals

    def record_snapshot(self, seconds: float, node_bytes: int, *, on_gpu: bool) -> None:
        self._costs.append(seconds)
        self._node_bytes, self._on_gpu = node_bytes, on_gpu

    def record_step(self, seconds: float) -> None:
        self._steps, self._training_s = self._steps + 1, self._training_s + seconds
        self._all_steps, self._shortest_step_s = self._all_steps + 1, min(self._shortest_step_s, seconds)

    def review(self) -> None:
        now, starting = time.monotonic(), self._all_steps <= _SAMPLES
        if (
            self._all_steps < _STEPS_BEFORE_PROPOSING
            or not self._costs
            or (now < self._next_review and not starting)
        ):
            return
        mean = max(self._training_s / self._steps, 1e-7)
        shortest = max(self._shortest_step_s, 1e-7)
        self._step_s = shortest if starting else (self._step_s + mean) / 2  # The first steps are slow.
        self._steps, self._training_s, self._next_review = 0, 0.0, now + _REVIEW_S
        costs = sorted(self._costs)
        cost = costs[(len(costs) - 1) // 2]
        self.notice_steps = _NOTICE_STEPS + int(_NOTICE_S / (shortest + costs[0] / self._intervals.snapshot))
        self._shortest_step_s = shortest if starting else math.inf
        if len(costs) < _SAMPLES and cost < _CHEAP_S:  # The first snapshots are slow too.
            cost = 0.0
        # Training on a GPU leaves CPUs idle for the work in the background.
        copy_s = (_COPY_S + (not self._on_gpu) * self._node_bytes / _COPY_BYTES_PER_S) / _COPY_SHARE
        save_s = min((_SAVE_S + self._node_bytes / _SAVE_BYTES_PER_S) / _SAVE_SHARE, _LONGEST_SAVE_INTERVAL_S)
        old = self.proposed or Intervals(0, 0, 0)
        snapshot = self._snapshot_every or self._interval(cost / _SNAPSHOT_SHARE, 1, old.snapshot)
        copy = self._interval(max(copy_s, _IDLE_FACTOR * self.copy_s), snapshot, old.copy)
        save = self._save_every or self._interval(max(save_s, _IDLE_FACTOR * self.save_s), snapshot, old.save)
        self.proposed = Intervals(snapshot, copy, save)
        self._alone_from = self._alone_from or now + _PATIENCE_S
        if now >= self._alone_from and not starting:
            self._intervals = self.proposed

    def _interval(self, seconds: float, unit: int, current: int) -> int:
        """The least power of two times `unit` that lasts so long. Noise does not shorten `current`."""
        steps = seconds / self._step_s
        if current >= unit and current / 2.5 < steps <= current:
            return current
        return min(unit << max(0, math.ceil(math.log2(max(steps, 1) / unit))), LONGEST_INTERVAL)
