from dataclasses import replace

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.health import Finding, Gpu, ProbeResult, Symptom, Verdict
from fleetwatch.model.repair import Card
from fleetwatch.policy import gpus
from tests.support.fake_world import GOOD, fleet
from tests.support.smi import RECORD

NONE_FOUND = ProbeResult(symptoms=(Symptom("smi.no_devices", "none"),), pci_gpus=1)


@pytest.mark.parametrize(
    ("report", "had", "missing"),
    [
        (ProbeResult(gpus=(GOOD,), pci_gpus=2), 0, True),
        (ProbeResult(gpus=(GOOD,), pci_gpus=1), 2, True),
        (ProbeResult(gpus=(GOOD,)), 1, False),
        (NONE_FOUND, 1, True),
        (NONE_FOUND, 0, False),
        (ProbeResult(symptoms=(Symptom("smi.failed", "no driver"),), pci_gpus=1), 1, False),
    ],
)
def test_when_a_gpu_counts_as_missing(report, had, missing):
    found = gpus.find_symptoms(report, replace(RECORD, most_gpus=had), fleet(), ())
    assert [each.code for each in found] == ["gpu.missing"] * missing


@pytest.mark.parametrize(
    ("evidence", "suspects"),
    [({"bus_id": "0000:1a:00"}, ("b",)), ({"uuid": "a"}, ("a",)), ({}, ())],
)
def test_only_the_card_at_fault_is_remembered(evidence, suspects):
    both = (Card("a", "00000000:19:00.0", "a", 0, 0), Card("b", "00000000:1A:00.0", "b", 0, 0))
    fault = Finding("xid.79", Verdict.MOVE, "lost", evidence)
    assert gpus.suspect_cards(replace(RECORD, cards=both, findings=(fault,))) == suspects


def test_a_virtual_gpu_has_no_identity():
    assert gpus.read_cards([Gpu(0, uuid="GPU-1", virtual=True)], ())[0].identity is None


def test_the_sizes_agree_with_ec2s_own_catalogue():
    catalogue = pytest.importorskip("moto.ec2.models.instance_types").INSTANCE_TYPES
    ec2 = Ec2Fleet(name="any", cloud="ec2", region="us-east-1", all=True)
    listed = {name: ec2.gpus_of(name) for name in catalogue if ec2.gpus_of(name)}
    assert len(listed) > 15
    assert listed == {name: catalogue[name]["GpuInfo"]["Gpus"][0]["Count"] for name in listed}


def test_no_devices_early_in_a_boot_is_not_yet_a_missing_gpu():
    booting = replace(RECORD, most_gpus=1, booting_since=1)
    assert list(gpus.find_symptoms(NONE_FOUND, booting, fleet(), ())) == []
