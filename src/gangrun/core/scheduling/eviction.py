"""Whom to stop so that a job fits: nobody unless it then does, and as little work lost as can be found."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from gangrun.core.scheduling.asks import Amount, fits, minus, plus
from gangrun.core.scheduling.bids import Bid
from gangrun.core.scheduling.board import Spot
from gangrun.core.scheduling.inventory import Machine
from gangrun.core.scheduling.placement import has_room
from gangrun.core.scheduling.tenants import Tenant

_CHOICE = 256
"""Victims are chosen among this many more nodes than the job needs."""
_GROUPS = 16

Cost = tuple[bool, float]
"""Whether a job is stopped outright, not merely shrunk; and the work lost."""


@dataclass(slots=True)
class Plan:
    spots: list[Spot] = field(default_factory=list)
    """Empty if the job cannot be made to fit."""
    victims: list[Tenant] = field(default_factory=list)
    retry_at: float = math.inf
    """When a job that is in the way stops being safe from eviction."""
    prospects: list[str] | None = None
    """If it failed after a full look: the machines where the job could be made to fit."""


@dataclass(slots=True)
class _Option:
    machine: Machine
    need: Amount
    room: Amount
    """With nobody evicted."""
    evictable: list[tuple[Tenant, Amount]]

    def fits_without(self, victims: dict[Tenant, None]) -> bool:
        room = self.room
        for tenant, amount in self.evictable:
            if tenant in victims:
                room = plus(room, amount)
        return fits(self.need, room)


def worth_planning(bid: Bid) -> bool:
    board = bid.board
    if not bid.lending or not board.soft_priorities:
        return False
    return bool(board.ledger.borrowers) or min(board.soft_priorities) <= bid.ask.priority


def plan(bid: Bid, earlier: Plan | None, changed: Iterable[str], *, evict: bool = True) -> Plan:
    """Room that will be free anyway counts as free, so the plan may have no victims.

    After an `earlier` plan that failed, only its prospects and the `changed` machines are looked at.
    """
    ask, machines = bid.ask, bid.pool.machines
    shelves = bid.pool.with_softest(ask.shape.least_gpus)
    if evict and sum(map(len, shelves)) < ask.min_nodes:
        return Plan()
    result = Plan()
    names: Iterable[str]
    if not evict:
        # After a server restart the nodes that were being cleared answer one by one: count on them all.
        names = sorted(machines, key=lambda name: not machines[name].ready)
    elif earlier and earlier.prospects is not None and bid.now < earlier.retry_at:
        result.retry_at = earlier.retry_at
        names = chain(earlier.prospects, changed)
    else:
        # Machines with room to come are never left out, or somebody might be evicted needlessly.
        soon = (grant.node for tenant in bid.board.leaving.values() for grant in tenant.attempt.grants)
        names = chain(soon, *bid.pool.with_free(ask.shape.least_gpus), *shelves)
    groups: dict[str | None, list[_Option]] = {}
    prospects: list[str] = []
    seen = set(bid.shunned)
    for name in names:
        machine = machines.get(name)
        if machine is None or name in seen or (evict and not machine.ready):
            continue
        seen.add(name)
        if (option := _option(bid, machine, result, evict)) is None:
            continue
        prospects.append(name)
        reservation = bid.barred_by(machine, option.need, option.room)
        # Evicting on another's reserved node would hold that job up for one more grace period.
        if reservation is None or (has_room(bid, machine, option.need) and bid.may_pass(reservation)):
            group = groups.setdefault(machine.labels.get(ask.within) if ask.within else "", [])
            group.append(option)
            if len(group) >= ask.min_nodes + _CHOICE:
                break
    enough = [group for value, group in groups.items() if value is not None and len(group) >= ask.min_nodes]
    choices = [_choose(bid, group) for group in enough[:_GROUPS]]
    result.prospects = prospects if evict else None
    return min(choices, key=lambda choice: choice[0])[1] if choices else result


def robs_a_shrinking_job(bid: Bid, plan: Plan) -> bool:
    """Whether it counts on nodes that an elastic job, of no lower priority, is about to come back to."""
    return any(
        tenant.shrinking and tenant.ask.priority >= bid.priority
        for machine, _ in plan.spots
        for tenant, _ in machine.tenants
    )


def _option(bid: Bid, machine: Machine, result: Plan, evict: bool) -> _Option | None:
    bid.work += 1
    if machine.softest[0] < bid.ask.shape.least_gpus:
        return None
    need = bid.ask.shape.need(machine.size)
    room = most = machine.room_soon(bid.job.id, bid.priority)
    evictable = []
    retry_at = math.inf
    for tenant, amount in machine.preemptible if evict else ():
        if (evictable_at := bid.evictable_at(tenant)) > bid.now:
            retry_at = min(retry_at, evictable_at)
        elif tenant.settled:
            evictable.append((tenant, amount))
            most = plus(most, amount)
    if fits(need, most):
        return _Option(machine, need, room, evictable)
    result.retry_at = min(result.retry_at, retry_at)
    return None


def _choose(bid: Bid, options: list[_Option]) -> tuple[Cost, Plan]:
    wanted = bid.ask.min_nodes
    spread = Counter(tenant for option in options for tenant, _ in option.evictable)
    lost = {tenant: tenant.work_lost(bid.now) for tenant in spread}
    # An elastic job can do without its last nodes.
    sheddable = {tenant: set(tenant.attempt.nodes[tenant.ask.min_nodes :]) for tenant in spread}

    def price(option: _Option) -> tuple[Cost, list[Tenant]]:
        costs = {
            tenant: (option.machine.name not in sheddable[tenant], lost[tenant] / min(spread[tenant], wanted))
            for tenant, _ in option.evictable
        }
        chosen = _cheapest_on(option, costs)
        return _sum([costs[tenant] for tenant in chosen]), chosen

    priced = sorted(((*price(option), option) for option in options), key=lambda entry: entry[0])
    victims = dict.fromkeys(tenant for _, chosen, _ in priced[:wanted] for tenant in chosen)
    _spare_the_unneeded(victims, lost, options, wanted)
    chosen = [(cost, option) for cost, _, option in priced if option.fits_without(victims)][:wanted]
    cost = (any(cost[0] for cost, _ in chosen), sum(lost[tenant] for tenant in victims))
    return cost, Plan([(option.machine, option.need) for _, option in chosen], list(victims))


def _cheapest_on(option: _Option, costs: dict[Tenant, Cost]) -> list[Tenant]:
    if fits(option.need, option.room):
        return []
    room, chosen = option.room, []
    for tenant, amount in sorted(option.evictable, key=lambda entry: costs[entry[0]]):
        chosen.append((tenant, amount))
        room = plus(room, amount)
        if fits(option.need, room):
            break
    for entry in chosen[::-1]:
        if fits(option.need, minus(room, entry[1])):
            chosen.remove(entry)
            room = minus(room, entry[1])
    alone = [[tenant] for tenant, amount in option.evictable if fits(option.need, plus(option.room, amount))]
    several = [tenant for tenant, _ in chosen]
    return min([several, *alone], key=lambda tenants: _sum([costs[tenant] for tenant in tenants]))


def _spare_the_unneeded(
    victims: dict[Tenant, None], lost: dict[Tenant, float], options: list[_Option], wanted: int
) -> None:
    """A victim frees all its nodes, which can make others needless."""
    on: dict[Tenant, list[_Option]] = {}
    for option in options:
        for tenant, _ in option.evictable:
            on.setdefault(tenant, []).append(option)
    fitting = sum(option.fits_without(victims) for option in options)
    for tenant in sorted(victims, key=lambda tenant: -lost[tenant]):
        before = sum(option.fits_without(victims) for option in on[tenant])
        del victims[tenant]
        without = fitting - before + sum(option.fits_without(victims) for option in on[tenant])
        if without >= wanted:
            fitting = without
        else:
            victims[tenant] = None


def _sum(costs: list[Cost]) -> Cost:
    return any(stopped for stopped, _ in costs), sum(lost for _, lost in costs)
