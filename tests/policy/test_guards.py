"""What blocks an action, against the promises of docs/safety.md."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.fleet_record import FleetRecord, Storm
from fleetwatch.model.machine import Action, StopCause
from fleetwatch.model.machine_record import IdleWait, Outage, Parking
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import Refusal, Remedy, RepairStep
from fleetwatch.policy import guards, plan
from tests.policy.builders import (
    HOUR,
    NOW,
    a_failure,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    an_order,
    cases,
    counts_of,
)

MOVE, MILD = a_need(), a_need(code="ecc.unrepaired")
START, OWED = a_need(Remedy.START, "evicted"), a_need(Remedy.RESUME, "owed")
GUESS = a_need(Remedy.START, plan.PROBABLY_EVICTED)
REPLACE = a_need(Remedy.REPLACE)
ORDERED = a_need(code="ordered", order=an_order(OrderKind.MOVE))

FAULTY, OFF = a_record("xid.79"), an_off_record()
PARKED = replace(FAULTY, parking=Parking(NOW + HOUR))
REFUSED = replace(FAULTY, refusal=Refusal(a_failure(ErrorKind.DENIED), 1, NOW + 1))
RESTARTED = (NOW - 3 * HOUR, NOW - 2 * HOUR, NOW - HOUR)
IN_MASS_STOP = an_off_record(outage=Outage(NOW, witnessed=True, wait_until=NOW + 1))
EPHEMERAL = a_machine(can=frozenset({Action.REBOOT}), can_at_a_loss=frozenset({Action.REDEPLOY}))
REPLACEABLE = a_record("xid.79", machine=a_machine(can=frozenset({Action.REPLACE})))

FREE = a_situation()
OBSERVING = a_situation(fleet=a_fleet(mode="observe"))
HELD = a_situation(holds=[Hold("tiles", None, "ann")])
OVERLAPPING = a_situation(other_fleets=[a_fleet(name="twin")])
CLOUD_DOWN = a_situation(cloud_failure=a_failure(ErrorKind.UNCERTAIN))
OWN = a_situation(is_own_machine=True)
AT_LIMIT = a_situation(counts=counts_of(replace(FAULTY, repair=a_repair()), healthy=4))
IN_STORM = a_situation(state=FleetRecord(storms={"xid.79": Storm(retry_at=NOW + HOUR)}))
STARTS_FAIL = a_situation(state=FleetRecord(failed_starts={"": NOW}))
ORDERED_DOWN = a_situation(state=FleetRecord(order=an_order(OrderKind.DOWN)))
SIZED = a_fleet().model_copy(update={"size": 2})


def mild(**wait):
    return a_record("ecc.unrepaired", idle_wait=IdleWait(NOW - HOUR, **wait))


@cases(
    "record, need, situation, code",
    {
        "observe mode": (FAULTY, MOVE, OBSERVING, "observe"),
        "observe mode, even for a restart": (OFF, START, OBSERVING, "observe"),
        "a dry run, even for an order": (FAULTY, ORDERED, a_situation(dry_run=True), "observe"),
        "a hold": (FAULTY, MOVE, HELD, "hold"),
        "a hold, even for an order": (FAULTY, ORDERED, HELD, "hold"),
        "a hold, even for an owed start": (OFF, OWED, HELD, "hold"),
        "the hold tag, in any case": (
            a_record(machine=a_machine(tags={"FleetWatch": "Hold"})),
            MOVE,
            FREE,
            "hold",
        ),
        "two fleets select it": (FAULTY, MOVE, OVERLAPPING, "overlap"),
        "two fleets, even for an order": (FAULTY, ORDERED, OVERLAPPING, "overlap"),
        "it could not be started again": (
            a_record(machine=a_machine(can=frozenset({Action.STOP}))),
            MOVE,
            FREE,
            "cannot",
        ),
        "a move would lose its OS disk": (a_record(machine=EPHEMERAL), MOVE, FREE, "cannot"),
        "it would lose its OS disk": (
            a_record(machine=EPHEMERAL),
            a_need(Remedy.REDEPLOY),
            FREE,
            "cannot",
        ),
        "it would get no successor": (REPLACEABLE, REPLACE, ORDERED_DOWN, "cannot"),
        "the fleet is above its size": (
            REPLACEABLE,
            REPLACE,
            a_situation(fleet=SIZED, state=FleetRecord(size=3)),
            "cannot",
        ),
        "fleetwatch runs on it": (FAULTY, ORDERED, OWN, "own_machine"),
        "another replica is to repair it": (
            FAULTY,
            MOVE,
            replace(OWN, next_replica="b"),
            "handover",
        ),
        "it is parked": (PARKED, MOVE, FREE, "parked"),
        "a person may have stopped it": (IN_MASS_STOP, GUESS, FREE, "mass_stop"),
        "3 restarts in 6 hours": (an_off_record(restarts=RESTARTED), START, FREE, "restarts"),
        "running work survives the fault": (mild(), MILD, FREE, "busy"),
        "idle at one probe only": (mild(idle_since=NOW), MILD, FREE, "confirming"),
        "silent, and its peers are yet to answer": (
            a_record("ssh.never_up", awaits_peers=True),
            a_need(Remedy.REBOOT, "ssh.never_up"),
            FREE,
            "confirming",
        ),
        "the cloud cannot be read": (FAULTY, MOVE, CLOUD_DOWN, "cloud"),
        "the cloud has just refused": (REFUSED, MOVE, FREE, "refused"),
        "a storm": (FAULTY, MOVE, IN_STORM, "storm"),
        "starts are failing": (mild(due_since=NOW), MILD, STARTS_FAIL, "capacity"),
        "the limit": (FAULTY, MOVE, AT_LIMIT, "limit"),
        "the limit, even for an order": (FAULTY, ORDERED, AT_LIMIT, "limit"),
        "observe mode plans only what would be done": (mild(), MILD, OBSERVING, "busy"),
    },
)
def test_what_blocks_a_repair(record, need, situation, code):
    assert guards.check_before_repair(record, need, situation).code == code


@cases(
    "record, need, situation",
    {
        "an urgent fault": (FAULTY, MOVE, FREE),
        "a mild fault, once it is idle": (mild(due_since=NOW), MILD, FREE),
        "an order in observe mode": (FAULTY, ORDERED, OBSERVING),
        "an order for a parked machine": (PARKED, ORDERED, FREE),
        "an order in a storm": (FAULTY, ORDERED, IN_STORM),
        "an order for a busy machine": (mild(), ORDERED, FREE),
        "an owed start, though two fleets select it": (OFF, OWED, OVERLAPPING),
        "a restart, at the limit": (OFF, START, AT_LIMIT),
        "a third restart": (an_off_record(restarts=RESTARTED[1:]), START, FREE),
        "any number of restarts after eviction": (
            an_off_record(StopCause.EVICTED, restarts=RESTARTED),
            START,
            FREE,
        ),
        "a guess, once the audit log has had its time": (
            IN_MASS_STOP,
            GUESS,
            a_situation(now=NOW + 1),
        ),
        "one more try after its rest": (PARKED, MOVE, a_situation(now=NOW + HOUR)),
        "switching a parked machine off": (PARKED, a_need(Remedy.PARK), FREE),
        "a retry after a refusal": (REFUSED, MOVE, a_situation(now=NOW + 1)),
        "a replacement": (REPLACEABLE, REPLACE, FREE),
        "the loss of an OS disk, with consent": (
            a_record(machine=EPHEMERAL),
            a_need(Remedy.REDEPLOY),
            a_situation(fleet=a_fleet(allow_replace=True)),
        ),
    },
)
def test_what_may_begin(record, need, situation):
    assert guards.check_before_repair(record, need, situation) is None


STOPPING = replace(FAULTY, repair=a_repair(step=RepairStep.STOP))
STARTING = replace(OFF, repair=a_repair(step=RepairStep.START))


@cases(
    "record, situation, code",
    {
        "a hold stops the next step": (STOPPING, HELD, "hold"),
        "a hold stops even an owed start": (STARTING, HELD, "hold"),
        "observe mode stops even an owed start": (STARTING, OBSERVING, "observe"),
        "an overlap stops a stop": (STOPPING, OVERLAPPING, "overlap"),
        "an overlap does not stop an owed start": (STARTING, OVERLAPPING, None),
        "fleetwatch does not stop its own machine": (STOPPING, OWN, "own_machine"),
        "no call while the cloud cannot be read": (STOPPING, CLOUD_DOWN, "cloud"),
        "a repair under way is within the limit": (STOPPING, AT_LIMIT, None),
        "new work stops a stop": (
            replace(mild(), repair=a_repair(MILD, RepairStep.STOP)),
            FREE,
            "busy",
        ),
        "failing starts stop a stop": (
            replace(mild(due_since=NOW), repair=a_repair(MILD, RepairStep.STOP)),
            STARTS_FAIL,
            "capacity",
        ),
        "failing starts do not stop a start": (
            replace(OFF, repair=a_repair(MILD, RepairStep.START)),
            STARTS_FAIL,
            None,
        ),
    },
)
def test_what_blocks_the_next_step(record, situation, code):
    block = guards.check_before_step(record, record.repair.step.action, situation)
    assert (block and block.code) == code
