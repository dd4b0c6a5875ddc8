from dataclasses import replace

from fleetwatch.model.faults import FaultRecord, FaultyCard
from fleetwatch.model.health import Symptom
from fleetwatch.policy import faults
from fleetwatch.policy.observe_probe import apply_probe
from tests.policy.builders import HOUR, NOW, a_gpu, a_probe_result, a_record, a_situation, cases

DAY = 24 * HOUR
CARD = (FaultyCard("GPU-1", "", "GPU-1"),)
VGPU = (FaultyCard("GPU-1", "", None),)
TWO_CARDS = (a_gpu(serial="11"), a_gpu(index=1, uuid="GPU-1", bus_id="0000:2A:00.0", serial="22"))


def a_fault(machine, days_ago, **fields):
    found = NOW - days_ago * DAY
    fault = FaultRecord(machine, machine, "", "", "", f"boot-{days_ago}", found, found)
    return replace(fault, **fields)


@cases(
    ("history", "expected"),
    {
        "one fault is no repeat": ([a_fault("a", 1)], []),
        "two in 30 days": ([a_fault("a", 1), a_fault("a", 29)], [("machine", "a", 2)]),
        "an older one is forgotten": ([a_fault("a", 1), a_fault("a", 31)], []),
        "boots with no fit probe between": ([a_fault("a", day, began=5) for day in (1, 2)], []),
        "a card on two machines": (
            [a_fault("a", 1, cards=CARD), a_fault("b", 2, cards=CARD)],
            [("card", "GPU-1", 2)],
        ),
        "a vGPU names no card": ([a_fault("a", 1, cards=VGPU), a_fault("b", 2, cards=VGPU)], []),
        "a host under two machines": (
            [a_fault("a", 1, physical_host="H"), a_fault("b", 2, physical_host="H")],
            [("host", "H", 2)],
        ),
        "unknown hosts are not one host": ([a_fault("a", 1), a_fault("b", 2)], []),
        "the most faults come first": (
            [a_fault("a", 1), a_fault("a", 2), *(a_fault("b", day) for day in (3, 4, 5))],
            [("machine", "b", 3), ("machine", "a", 2)],
        ),
    },
)
def test_who_is_a_repeat_offender(history, expected):
    offenders = faults.find_offenders(history, NOW)
    assert [(offender.kind, offender.id, offender.faults) for offender in offenders] == expected


def after(*results):
    record, written = a_record(), []
    for result in results:
        change = apply_probe(record, result, a_situation(record))
        record, written = change.record, written + [write.value for write in change.writes]
    return written


def test_a_lost_card_keeps_the_serial_number_that_it_showed_before():
    xid = Symptom("xid.79", "fell off the bus", {"bus_id": "0000:2a:00", "line": "NVRM: Xid 79"})
    lost = a_probe_result("gpu.lost", gpus=None, logged=(xid,))
    (fault,) = after(a_probe_result(gpus=TWO_CARDS), lost, lost)
    assert [card.serial for card in fault.cards] == ["22"]
    assert [detail.line for detail in fault.details] == ["", "NVRM: Xid 79"]


def test_a_card_of_an_earlier_boot_is_not_blamed_for_one_that_cannot_be_read():
    lost = a_probe_result("gpu.lost", gpus=None, boot_id="boot-2")
    (fault,) = after(a_probe_result(), lost, lost)
    assert fault.cards == ()


def test_a_missing_card_is_not_blamed_on_the_one_that_is_left():
    (fault,) = after(a_probe_result(gpus=TWO_CARDS), a_probe_result(gpus=TWO_CARDS[:1]))
    assert fault.cards == ()


def test_a_fault_on_the_disk_is_not_counted():
    assert after(a_probe_result("driver.mismatch", gpus=None)) == []
