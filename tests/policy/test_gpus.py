"""The health of a machine's GPUs, against docs/verdicts.md."""

from dataclasses import replace

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.health import EccCounts, Gpu
from fleetwatch.model.repair import Card
from fleetwatch.policy import gpus
from tests.policy.builders import (
    a_finding,
    a_fleet,
    a_gpu,
    a_machine,
    a_probe_result,
    a_record,
    cases,
)

OLD_ERRORS = a_gpu(lifetime=EccCounts(28))
REPAIRED = replace(OLD_ERRORS, repaired=1)


def codes(result, record=None, known_bad=(), **keys):
    symptoms = gpus.find_symptoms(result, record or a_record(), a_fleet(**keys), known_bad)
    return [symptom.code for symptom in symptoms]


@cases(
    "gpu, expected",
    {
        "clean": (a_gpu(), []),
        "errors in this boot": (replace(REPAIRED, volatile=EccCounts(1)), ["ecc.uncorrectable"]),
        "old errors with no repair": (OLD_ERRORS, ["ecc.unrepaired"]),
        "old errors that it has repaired": (REPAIRED, ["ecc.repaired"]),
        "old errors with a repair pending": (
            replace(OLD_ERRORS, repair_pending=True),
            ["ecc.repair_pending"],
        ),
        "SRAM cannot be repaired": (
            replace(REPAIRED, lifetime=EccCounts(0, 5)),
            ["ecc.unrepaired"],
        ),
        "a few SRAM errors, and no flag": (
            replace(REPAIRED, lifetime=EccCounts(0, 4)),
            ["ecc.old_sram"],
        ),
        "the flag decides, where there is one": (
            replace(REPAIRED, lifetime=EccCounts(0, 9), has_sram_threshold=True),
            ["ecc.old_sram"],
        ),
        "few SRAM errors do not excuse DRAM": (
            replace(REPAIRED, lifetime=EccCounts(1, 1), repaired=0),
            ["ecc.unrepaired"],
        ),
        "no page left to retire": (
            a_gpu(repair_pending=True, retired_pages=64),
            ["ecc.retirement_full"],
        ),
        "a failed remap": (a_gpu(remap_failed=True), ["ecc.remap_failed"]),
        "a few corrected errors are nothing": (a_gpu(lifetime=EccCounts(0, 0, 1000)), []),
        "unreadable is not zero": (
            a_gpu(volatile=EccCounts(), lifetime=EccCounts()),
            ["ecc.unreadable"],
        ),
        "a card with no ECC has no counters": (Gpu(0), []),
        "ECC switched off": (Gpu(0, ecc_enabled=False), ["ecc.off"]),
        "off the bus": (Gpu(0, lost=True), ["gpu.lost"]),
        "the driver asks for a reset": (a_gpu(recovery_action="Reset"), ["driver.needs_reset"]),
        "or for one after a drain": (
            a_gpu(recovery_action="Drain and Reset"),
            ["driver.needs_drain"],
        ),
    },
)
def test_the_symptoms_of_a_card(gpu, expected):
    assert codes(a_probe_result(gpus=(gpu,))) == expected


SEEN_WITH_FEWER = a_record(cards=gpus.read_cards([a_gpu(lifetime=EccCounts(27))], ()))


@cases(
    "gpu, history, expected",
    {
        "the count grew while we watched": (REPAIRED, {"record": SEEN_WITH_FEWER}, "ecc.grew"),
        "strict excuses no old errors": (REPAIRED, {"ecc": "strict"}, "ecc.unrepaired"),
        "nor are those of a card that we left": (
            REPAIRED,
            {"known_bad": ["GPU-0"]},
            "ecc.unrepaired",
        ),
        "a card that we left, with no errors": (a_gpu(), {"known_bad": ["GPU-0"]}, "card.known"),
    },
)
def test_a_card_with_a_history(gpu, history, expected):
    assert codes(a_probe_result(gpus=(gpu,)), **history) == [expected]


@cases(
    "virtual, ending",
    {
        "a card's own count grew": (False, "up from 0 when first seen"),
        "a vGPU may be on another card": (True, "first showed 0, perhaps on another card"),
    },
)
def test_what_is_said_of_a_higher_lifetime_count(virtual, ending):
    record = a_record(cards=(Card("GPU-0", "", None, 0, 0),))
    result = a_probe_result(gpus=(replace(REPAIRED, virtual=virtual),))
    (symptom,) = gpus.find_symptoms(result, record, a_fleet(), ())
    assert symptom.message.endswith(ending)


NO_DEVICES = a_probe_result("smi.no_devices", gpus=None, pci_gpus=1)
HAD_ONE, HAD_TWO = a_record(most_gpus=1), a_record(most_gpus=2)


@cases(
    "result, record, expected",
    {
        "fewer than the PCI bus shows": (a_probe_result(pci_gpus=2), a_record(), ["gpu.missing"]),
        "fewer than it had": (a_probe_result(pci_gpus=1), HAD_TWO, ["gpu.missing"]),
        "fewer than its cloud says": (
            a_probe_result(pci_gpus=1),
            a_record(machine=a_machine(gpu_count=2)),
            ["gpu.missing"],
        ),
        "as many as it had": (a_probe_result(), HAD_ONE, []),
        "no devices, where it had one": (NO_DEVICES, HAD_ONE, ["gpu.missing"]),
        "no devices may be a wrong driver": (NO_DEVICES, a_record(), []),
        "no devices early in a boot": (NO_DEVICES, replace(HAD_ONE, booting_since=1), []),
        "nvidia-smi failed": (a_probe_result("smi.failed", gpus=None, pci_gpus=1), HAD_ONE, []),
        "a GPU with no nvidia-smi": (
            a_probe_result(gpus=None, has_smi=False),
            HAD_ONE,
            ["smi.missing"],
        ),
        "a machine with no GPU": (a_probe_result(gpus=None, has_smi=False), a_record(), []),
    },
)
def test_when_a_gpu_counts_as_missing(result, record, expected):
    assert codes(result, record) == expected


def test_the_configured_number_of_gpus_replaces_every_other():
    assert codes(a_probe_result(pci_gpus=2), HAD_TWO, gpus=1) == []


A, B = Card("a", "00000000:19:00.0", "a", 0, 0), Card("b", "00000000:1A:00.0", "b", 0, 0)


@cases(
    "fault, cards, suspects",
    {
        "named by its slot": (a_finding("xid.79", bus_id="0000:1a:00"), (A, B), ("b",)),
        "named by its UUID": (a_finding("xid.79", uuid="a"), (A, B), ("a",)),
        "neither of two, if none is named": (a_finding("xid.79"), (A, B), ()),
        "a sole card": (a_finding("xid.79"), (A,), ("a",)),
        "never for a job's log": (a_finding("job.ecc"), (A,), ()),
        "never for the host's fault": (a_finding("cloud.host_failed"), (A,), ()),
        "nor for an adapter's": (a_finding("network.adapter_failed"), (A,), ()),
        "never for what a reboot mends": (a_finding("xid.119"), (A,), ()),
    },
)
def test_only_the_card_at_fault_is_remembered(fault, cards, suspects):
    assert gpus.suspect_cards(a_record(fault, cards=cards)) == suspects


def virtual(errors):
    return Card("v", "", None, errors, errors)


@cases(
    "before, after, hardware, look_alike",
    {
        "the same card": (A, A, "same", True),
        "another card": (A, B, "changed", False),
        "vGPUs with the very same errors": (virtual(28), virtual(28), "unknown", True),
        "vGPUs with other errors": (virtual(28), virtual(3), "unknown", False),
        "vGPUs with no errors": (virtual(0), virtual(0), "unknown", False),
    },
)
def test_whether_a_move_changed_the_hardware(before, after, hardware, look_alike):
    assert gpus.compare_cards([before], [after]) == hardware
    assert gpus.look_like_same_cards([before], [after]) is look_alike


def test_a_virtual_gpu_has_no_identity():
    assert gpus.read_cards([Gpu(0, uuid="GPU-1", virtual=True)], ())[0].identity is None


def test_the_sizes_agree_with_ec2s_own_catalogue():
    catalogue = pytest.importorskip("moto.ec2.models.instance_types").INSTANCE_TYPES
    ec2 = Ec2Fleet(name="any", cloud="ec2", region="us-east-1", all=True)
    listed = {name: ec2.gpus_of(name) for name in catalogue if ec2.gpus_of(name)}
    assert len(listed) > 15
    assert listed == {name: catalogue[name]["GpuInfo"]["Gpus"][0]["Count"] for name in listed}
    several = {
        name
        for name, described in catalogue.items()
        for gpu in described.get("GpuInfo", {}).get("Gpus", ())
        if gpu["Manufacturer"] == "NVIDIA" and gpu["Count"] > 1
    }
    assert several == listed.keys()
