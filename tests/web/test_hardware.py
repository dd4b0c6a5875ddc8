from dataclasses import replace

import pytest

from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine_record import Probation
from fleetwatch.model.repair import Card
from fleetwatch.web.hardware import gpus_json, open_faults_json
from tests.policy.builders import a_record

CARDS = tuple(Card(f"GPU-{n}", f"00000000:0{n}:00.0", None, 0, 0) for n in (1, 2))
WELL = replace(a_record(), cards=CARDS, boot_id="a", cards_read_in="a", findings=())


def found(code, verdict, **evidence):
    return {"findings": (Finding(code, verdict, "so it is", evidence),)}


@pytest.mark.parametrize(
    ("fields", "verdicts"),
    [
        ({}, ["healthy", "healthy"]),
        (found("ecc.volatile", Verdict.MOVE, uuid="GPU-1"), ["move", "healthy"]),
        (found("xid.119", Verdict.REBOOT, bus_id="0000:02:00"), ["healthy", "reboot"]),
        (found("gpu.missing", Verdict.MOVE, found=2, expected=3), ["healthy", "healthy", "move"]),
        (found("host.disk_full", Verdict.WARN), ["healthy", "healthy"]),
        (found("smi.hung", Verdict.REBOOT), [None, None]),
        (found("xid.79", Verdict.MOVE), [None, None]),
        (found("ssh.unreachable", Verdict.WARN), [None, None]),
        ({"findings": None}, [None, None]),
        ({"boot_id": "b"}, [None, None]),
    ],
)
def test_a_gpu_is_called_healthy_only_if_it_was_read(fields, verdicts):
    assert [gpu["verdict"] for gpu in gpus_json(replace(WELL, **fields))] == verdicts


def test_a_fault_that_a_reboot_hides_is_open_until_probation_ends():
    rebooted = replace(WELL, probation=Probation(("xid.119",), 0))
    assert [fault["code"] for fault in open_faults_json(rebooted)] == ["xid.119"]
    assert open_faults_json(WELL) == []
