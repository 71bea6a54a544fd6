"""Holdings against quotas, fair share and array limits. Quotas and shares are those of all queues."""

from collections import Counter

from gangrun.core.allocating.holding import Holding, demand
from gangrun.core.cluster import Cluster
from gangrun.core.scheduling.asks import NOTHING, Amount, Ask, minus
from gangrun.core.scheduling.board import Board
from gangrun.core.scheduling.quotas import Account
from gangrun.core.scheduling.tenants import weight


class Books:
    def __init__(self, cluster: Cluster, board: Board) -> None:
        self._cluster, self._board = cluster, board
        self.array_slots: Counter[str] = Counter()

    def exceeded(self, ask: Ask, amount: Amount) -> list[Account]:
        """Nothing is borrowed, since the engine would not make the borrower give way."""
        return [account for account in self._board.ledger.accounts(ask) if not account.has_room(None, amount)]

    def update(self, holding: Holding) -> None:
        board, job = self._board, holding.job
        holds = bool(holding.allocations)
        # A gang that has lost a node keeps the quota for its replacement.
        booked = demand(job.spec, max(holding.size, job.spec.min_nodes) if holds else 0)
        if job.active and job.spec.gpus == "all":
            booked = (max(booked[0], sum(len(grant.gpus) for grant in job.active.grants)), *booked[1:])
        if booked != holding.booked:
            board.ledger.earmark(Ask.of(job), minus(booked, holding.booked))
            holding.booked, board.dirty = booked, True
        used = weight(*booked[:2]) if job.active else 0.0
        if used != holding.weight:
            board.shares.release(job.user, holding.weight)
            board.shares.hold(job.user, used, self._cluster.now)
            holding.weight = used
        if job.array and holds != holding.in_array:
            holding.in_array = holds
            self.array_slots[job.array.array] += 1 if holds else -1
            if not self.array_slots[job.array.array]:
                del self.array_slots[job.array.array]

    def enter_again(self, holding: Holding) -> None:
        """After a change of policy, which begins a new ledger."""
        holding.booked = NOTHING
        self.update(holding)

    def served(self, user: str) -> None:
        self._board.shares.hold(user, 0.0, self._cluster.now)  # Only users that it knows take turns.
        self._board.shares.served(user, self._cluster.now)
