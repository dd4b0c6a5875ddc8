import csv
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.guest import smi, smi_xml
from fleetwatch.model.health import worst
from fleetwatch.model.report import Report
from fleetwatch.policy.diagnose import diagnose
from tests.support.smi import RECORD, card, codes, findings, xml
from tests.support.virtual import fleet


def test_every_recorded_layout_gets_its_verdict(captures):
    with (captures / "gpu/INDEX.tsv").open() as index:
        rows = [row for row in csv.DictReader(index, delimiter="\t") if "smi-xml/" in row["file"]]
    assert len(rows) == len(list((captures / "gpu/smi-xml").iterdir()))
    for row in rows:
        verdict = worst(findings((captures / "gpu" / row["file"]).read_text()))
        assert verdict in row["verdict"].split("|"), row["file"]


def test_a_total_is_not_counted_beside_its_parts(captures):
    (gpu,) = smi_xml.gpus((captures / "gpu/smi-xml/v100-double-bit.xml").read_text())
    assert gpu.volatile.uncorrectable == 2


MIG = """<mig_devices><mig_device><ecc_error_count><volatile_count>
<sram_uncorrectable>1</sram_uncorrectable></volatile_count></ecc_error_count></mig_device>
</mig_devices>"""
ODD_NAME = "<processes><process_info><process_name>a<b&c</process_name></process_info></processes>"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (xml(card()), []),
        (xml(card(), card(), card(volatile=1)), ["ecc.uncorrectable"]),
        (xml(card(lifetime=28)), ["ecc.unrepaired"]),
        (xml(card(lifetime=2, remapped=2)), ["ecc.repaired"]),
        (xml(card(lifetime=2, pending="Yes")), ["ecc.repair_pending"]),
        (xml(card(volatile="N/A", extra=MIG)), ["ecc.uncorrectable"]),
        (xml(card(volatile=1, extra=ODD_NAME)), ["ecc.uncorrectable"]),
        (xml(card(volatile="Unknown Error")), ["ecc.unreadable"]),
        (xml(card(volatile="N/A", lifetime="N/A")), ["ecc.unreadable"]),
        (xml(card(volatile="-1")), ["ecc.unreadable"]),
        (xml(card(volatile="GPU is lost")), ["gpu.lost"]),
        (xml("<gpu/>"), ["ecc.unreadable"]),
        (xml(), ["smi.incomplete"]),
        (f"Welcome!\n{xml(card())}\nbye", []),
        (f'<!DOCTYPE a [<!ENTITY e "0">]>{xml(card(volatile="&e;"))}', ["smi.incomplete"]),
        ("", ["smi.failed"]),
    ],
)
def test_what_a_report_means(output, expected):
    assert codes(output) == expected


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (9, "NVIDIA-SMI has failed", ["smi.failed"]),
        (255, xml(card()), ["smi.failed"]),
        (15, "GPU is lost", ["gpu.lost"]),
        (14, xml(card()), ["smi.inforom"]),
        (14, "", ["smi.incomplete", "smi.inforom"]),
        (124, "", ["smi.timeout"]),
    ],
)
def test_what_an_exit_status_means(status, output, expected):
    assert codes(output, status) == expected


def test_old_repaired_errors_convict_if_they_grew_or_the_fleet_is_strict():
    output = xml(card(lifetime=3, remapped=3))
    assert codes(output, record=replace(RECORD, cards_at_first={"GPU-1": 3})) == ["ecc.repaired"]
    assert codes(output, record=replace(RECORD, cards_at_first={"GPU-1": 2})) == ["ecc.grew"]
    assert codes(output, ecc="strict") == ["ecc.unrepaired"]


def test_fewer_gpus_than_the_config_expects():
    assert codes(xml(card()), gpus=2) == ["gpu.missing"]


@pytest.mark.parametrize(
    ("pci_gpus", "has_gpu", "verdict"),
    [(0, False, "healthy"), (1, False, "unknown"), (0, True, "unknown")],
)
def test_no_nvidia_smi_is_fine_only_where_there_is_no_gpu(pci_gpus, has_gpu, verdict):
    record = replace(RECORD, machine=replace(RECORD.machine, size="any", has_gpu=has_gpu))
    report = smi.parse("absent", Report(pci_gpus=pci_gpus))
    assert worst(diagnose(report, record, fleet())) == verdict


def test_a_report_cut_anywhere_is_unknown():
    whole = xml(card(), card())
    assert {worst(findings(whole[:length])) for length in range(len(whole))} == {"unknown"}


@given(st.text(), st.integers(0, 600))
def test_noise_in_a_report_gives_printable_findings(noise, at):
    whole = xml(card(volatile=1))
    found = findings(whole[:at] + noise + whole[at:])
    assert all(finding.message.isprintable() for finding in found)
