"""Which events are one interruption, and which event a late cause belongs to."""

import pytest

from fleetwatch.model.events import timestamp
from fleetwatch.model.fleet_record import ObservedPeriod
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.interruptions import from_events, with_causes
from tests.support.fake_world import EPOCH, HOUR, MINUTE, fleet


def ts(minute):
    return timestamp(EPOCH + minute * MINUTE)


def event(minute, name, evidence=None, **fields):
    return {"ts": ts(minute), "event": name, "reason": "", "evidence": evidence or {}, **fields}


def probably_evicted(minute):
    return event(minute, "machine.evicted", {"recorded": False})


def evicted(minute):
    return event(minute, "machine.evicted", {"recorded": True, "by": "platform"})


def new_boot(minute):
    return event(minute, "machine.rebooted", {"boot_id": f"boot-{minute}"})


def our(minute, action):
    return event(minute, "action.started", action=action)


def verdict(minute, word, code=None):
    return event(minute, "machine.verdict", verdict=word, code=code)


def explained(minute, sign, noticed, what, at, code="requested"):
    evidence = {"sign": sign, "noticed": ts(noticed), "at": ts(at), "what": what}
    evidence |= {"by": "person", "source": "Activity Log"}
    return event(minute, "machine.explained", evidence, code=code, reason=f"{what} by ann")


def interruptions(events):
    machine = {"machine": "vm0", "machine_id": "id-vm0"}
    logged = [machine | {"seq": seq} | fields for seq, fields in enumerate(events, 1)]
    coverage = Coverage(fleet(), [ObservedPeriod(EPOCH - HOUR, EPOCH + 9 * HOUR)], EPOCH + 9 * HOUR)
    return from_events(with_causes(logged), coverage)


CASES = {
    "a late cause corrects a guess": (
        [probably_evicted(1), explained(20, "off", 1, "stopped", 0)],
        ["was stopped by ann"],
    ),
    "an unknown cause leaves the guess": (
        [probably_evicted(1), event(33, "machine.explained", {"noticed": ts(1)}, code="unknown")],
        ["was probably evicted"],
    ),
    "a late cause goes to its own event, and not the latest": (
        [probably_evicted(1), our(2, "start"), new_boot(9), explained(20, "off", 1, "stopped", 0)],
        ["was stopped by ann", "rebooted"],
    ),
    "a person's stop that we never saw does not undo the eviction before it": (
        [evicted(1), our(15, "start"), explained(20, "off", 16, "stopped", 10)],
        ["was evicted by the platform"],
    ),
    "the cause of an outage that has no event is not given to an earlier reboot": (
        [
            new_boot(1),
            verdict(1, "healthy"),
            event(50, "machine.explained", {"sign": "off", "at": ts(40)}, code="requested"),
        ],
        ["rebooted"],
    ),
    "a slow reboot of ours is not also somebody else's": (
        [our(1, "reboot"), verdict(2, "unknown"), new_boot(8)],
        ["was rebooted by fleetwatch"],
    ),
    "a reboot that the cloud and then a probe show is one": (
        [event(1, "machine.rebooted"), new_boot(3)],
        ["rebooted"],
    ),
    "two new boots are two": ([new_boot(1), new_boot(3)], ["rebooted", "rebooted"]),
    "going off is no part of the reboot before it": (
        [our(1, "reboot"), event(5, "machine.stopped")],
        ["was rebooted by fleetwatch", "went off"],
    ),
    "an eviction is no part of a stop of ours": (
        [our(1, "stop"), evicted(20)],
        ["was stopped by fleetwatch", "was evicted by the platform"],
    ),
    "a refused call is none": (
        [our(1, "stop"), event(1, "action.failed", action="stop", code="denied")],
        [],
    ),
    "a deletion explains the going off that it caused": (
        [probably_evicted(1), event(3, "machine.gone"), explained(9, "gone", 3, "deleted", 0)],
        ["was deleted by ann"],
    ),
    "a later deletion does not": (
        [probably_evicted(1), event(21, "machine.gone"), explained(29, "gone", 21, "deleted", 20)],
        ["was probably evicted"],
    ),
    "two reboots that the cloud has dated are two": (
        [event(minute, "machine.rebooted", {"at": ts(minute)}) for minute in (1, 21)],
        ["rebooted", "rebooted"],
    ),
    "a reimage is first seen as a reboot": (
        [
            new_boot(1),
            event(2, "machine.reprovisioned", code="disk"),
            explained(9, "disk", 2, "reimaged", 0, code="reimaged"),
        ],
        ["was reimaged by ann"],
    ),
    "a fault is one for as long as its boot lasts": (
        [verdict(1, "move", "xid.79"), verdict(2, "move", "xid.79")],
        ["had a hardware fault"],
    ),
    "a machine that rejoins with its fault has it anew": (
        [verdict(1, "move", "xid.79"), event(2, "machine.left"), verdict(90, "move", "xid.79")],
        ["had a hardware fault", "had a hardware fault"],
    ),
}


@pytest.mark.parametrize(("events", "phrases"), CASES.values(), ids=CASES)
def test_events_become_interruptions(events, phrases):
    assert [found.phrase for found in interruptions(events)] == phrases


def test_an_eviction_after_a_reboot_is_not_dated_by_the_reboot():
    reboot, eviction = interruptions([event(1, "machine.rebooted"), evicted(20)])
    assert reboot.latest == EPOCH + MINUTE
    assert eviction.earliest > reboot.latest


def test_the_time_of_a_deletion_is_not_given_to_an_eviction_that_has_its_own_record():
    gone = [event(3, "machine.gone"), explained(4, "gone", 3, "evicted", 0, code="evicted")]
    [eviction] = interruptions([evicted(1), *gone])
    assert eviction.happened is None
    assert eviction.latest == EPOCH + MINUTE
