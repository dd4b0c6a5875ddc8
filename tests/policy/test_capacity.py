"""Early retries of starts, against "Machines that are off" in docs/configuration.md."""

import math

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Power
from fleetwatch.model.repair import Block, BlockCode, CallState, Remedy
from fleetwatch.policy import capacity
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_machine,
    a_need,
    a_record,
    a_repair,
    an_off_record,
    cases,
)

NO_CAPACITY = a_failure(ErrorKind.CAPACITY)


def waiting(name, tried_ago, failure=NO_CAPACITY, call=CallState.NONE, block=None):
    times = {"called_at": NOW - tried_ago, "retry_at": NOW + MINUTE}
    repair = a_repair(a_need(Remedy.START, "evicted"), failure=failure, call=call, **times)
    return an_off_record(machine=a_machine(name, Power.STOPPED), repair=repair, block=block)


def came_up(ago, adopted_ago=2 * HOUR, size=""):
    times = {"power_since": NOW - ago, "adopted_at": NOW - adopted_ago}
    return a_record(machine=a_machine("up", size=size), **times)


A, B = waiting("a", 200), waiting("b", 100)
NEVER = math.inf


def retried(records, *, take_turns):
    changes, next_at = capacity.retry_early(records, NOW, take_turns=take_turns)
    assert all(change.record.repair.retry_at <= NOW for change in changes)
    return [change.record.machine.name for change in changes], next_at - NOW


@cases(
    "records, expected",
    {
        "all that tried before it": ([A, B, came_up(1)], (["a", "b"], NEVER)),
        "not one that has tried since": ([A, B, came_up(150)], (["a"], NEVER)),
        "one that has just tried rests first": ([waiting("a", 10), came_up(1)], ([], 20)),
        "another size shows nothing": ([A, came_up(1, size="other")], ([], NEVER)),
        "nor a machine that was found running": ([A, came_up(1, adopted_ago=1)], ([], NEVER)),
        "a quota is not capacity": (
            [waiting("a", 200, a_failure(ErrorKind.QUOTA)), came_up(1)],
            ([], NEVER),
        ),
        "a wait that the cloud asked for stands": (
            [waiting("a", 200, a_failure(ErrorKind.CAPACITY, retry_after=600)), came_up(1)],
            ([], NEVER),
        ),
        "a held machine is left": (
            [waiting("a", 200, block=Block(BlockCode.HOLD, "held")), came_up(1)],
            ([], NEVER),
        ),
    },
)
def test_which_starts_a_success_brings_forward(records, expected):
    assert retried(records, take_turns=False) == expected


@cases(
    "records, expected",
    {
        "the one that has waited longest": ([B, A, came_up(300)], (["a"], NEVER)),
        "20 s after any other's try": (
            [A, waiting("b", 5, call=CallState.ACCEPTED), came_up(300)],
            ([], 15),
        ),
        "and 75 s after its own": ([waiting("a", 50), came_up(300)], ([], 25)),
        "none after an hour without a success": ([A, B, came_up(61 * MINUTE)], ([], NEVER)),
    },
)
def test_whose_turn_it_is_to_try(records, expected):
    assert retried(records, take_turns=True) == expected
