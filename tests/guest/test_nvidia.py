import csv
import io
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.guest import saved
from fleetwatch.guest.nvidia.smi_xml import read_xml
from fleetwatch.model.health import ProbeResult, worst_verdict
from fleetwatch.model.repair import Card
from fleetwatch.policy.diagnose import diagnose
from fleetwatch.policy.situation import Situation
from tests.support.fake_world import fleet
from tests.support.smi import RECORD, card, codes, findings, xml


def test_every_recorded_layout_gets_its_verdict(captures):
    with (captures / "gpu/INDEX.tsv").open() as index:
        rows = [row for row in csv.DictReader(index, delimiter="\t") if "smi-xml/" in row["file"]]
    assert len(rows) == len(list((captures / "gpu/smi-xml").iterdir()))
    for row in rows:
        verdict = worst_verdict(findings((captures / "gpu" / row["file"]).read_text()))
        assert verdict in row["verdict"].split("|"), row["file"]


def test_a_total_is_not_counted_beside_its_parts(captures):
    (gpu,) = read_xml((captures / "gpu/smi-xml/v100-double-bit.xml").read_text()).gpus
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
        (xml(card() + f'<a xmlns="{"n" * 20_000}"/>'), ["smi.incomplete"]),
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
        (18, "", ["driver.mismatch"]),
        (255, "Failed to initialize NVML: Driver/library version mismatch", ["driver.mismatch"]),
        (None, "Failed to initialize NVML: Driver/library version mismatch", ["driver.mismatch"]),
        (6, "No devices were found", ["smi.no_devices"]),
        (None, "No devices were found", ["smi.no_devices"]),
        (None, "Failed to initialize NVML: Unknown Error", ["smi.failed"]),
        (
            None,
            "WARNING: infoROM is corrupted at gpu 0000:00:1E.0",
            ["smi.incomplete", "smi.inforom"],
        ),
        (0, f"If a GPU is lost, call us.\n{xml(card())}", []),
    ],
)
def test_what_an_exit_status_means(status, output, expected):
    assert codes(output, status) == expected


def nest(path, value):
    for tag in reversed(path.split("/")):
        value = f"<{tag}>{value}</{tag}>"
    return value


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("gpu_recovery_action", "None", []),
        ("gpu_recovery_action", "Unknown Error", []),
        ("gpu_recovery_action", "Reboot", ["driver.needs_reset"]),
        ("gpu_recovery_action", "Drain and Reset", ["driver.needs_drain"]),
        ("gpu_recovery_action", "Drain P2P", ["driver.recovery"]),
        ("gpu_reset_status/reset_required", "Yes", ["driver.needs_reset"]),
        ("ecc_errors/tpc_repair_pending", "Yes", ["gpu.repair_pending"]),
        ("ecc_errors/unrepairable_memory", "Yes", ["ecc.unrepairable"]),
        ("clocks_event_reasons/clocks_event_reason_sw_power_cap", "Active", []),
        ("clocks_throttle_reasons/clocks_throttle_reason_hw_slowdown", "Active", ["gpu.slowdown"]),
        ("vgpu_software_licensed_product/license_status", "Unlicensed", ["gpu.unlicensed"]),
        ("fabric/state", "In Progress", ["gpu.fabric"]),
        ("retired_pages/double_bit_retirement/retired_count", "62", []),
    ],
)
def test_what_a_field_means(path, value, expected):
    assert codes(xml(card(extra=nest(path, value)))) == expected


def test_a_full_retirement_table_cannot_take_another_page():
    retired = nest("retired_pages/double_bit_retirement/retired_count", 62)
    assert codes(xml(card(pending="Yes", extra=retired))) == ["ecc.retirement_full"]


def test_a_vgpu_has_no_identity():
    virtual = nest("gpu_virtualization_mode/virtualization_mode", "VGPU")
    gpus = read_xml(xml(card(), card(extra=virtual))).gpus
    assert [gpu.identity for gpu in gpus] == ["GPU-1", None]


def test_old_repaired_errors_are_a_fault_if_they_grew_or_the_fleet_is_strict():
    output = xml(card(lifetime=3, remapped=3))
    assert codes(output, record=replace(RECORD, cards=(Card("GPU-1", "", None, 3, 3),))) == [
        "ecc.repaired"
    ]
    assert codes(output, record=replace(RECORD, cards=(Card("GPU-1", "", None, 2, 2),))) == [
        "ecc.grew"
    ]
    assert codes(output, ecc="strict") == ["ecc.unrepaired"]


def test_fewer_gpus_than_the_config_expects():
    assert codes(xml(card()), gpus=2) == ["gpu.missing"]


@pytest.mark.parametrize(
    ("pci_gpus", "has_gpu", "verdict"),
    [(0, False, "healthy"), (1, False, "unknown"), (0, True, "unknown")],
)
def test_no_nvidia_smi_is_fine_only_where_there_is_no_gpu(pci_gpus, has_gpu, verdict):
    record = replace(RECORD, machine=replace(RECORD.machine, size="any", has_gpu=has_gpu))
    report = ProbeResult(has_smi=False, pci_gpus=pci_gpus)
    assert worst_verdict(diagnose(report, record, Situation(fleet(), 0))) == verdict


def test_a_report_cut_anywhere_is_unknown():
    whole = xml(card(), card())
    assert {worst_verdict(findings(whole[:length])) for length in range(len(whole))} == {"unknown"}


@given(st.text(), st.integers(0, 600))
def test_noise_in_a_report_gives_printable_findings(noise, at):
    whole = xml(card(volatile=1))
    found = findings(whole[:at] + noise + whole[at:])
    assert all(finding.message.isprintable() for finding in found)


def utilizations(text):
    return [gpu.utilization for gpu in saved.read_saved_file(io.BytesIO(text.encode())).gpus]


@pytest.mark.parametrize("name", ["smi-xml/t4-595-one-corrected.xml", "smi-text/h100-590.txt"])
def test_a_saved_report_gives_the_utilization(captures, name):
    text = (captures / "gpu" / name).read_text()
    busy = re.sub(r"(<gpu_util>|Utilization\s+GPU +: )\d+", r"\g<1>61", text)
    assert set(utilizations(busy)) == {61}


def test_a_card_that_does_not_say_is_not_idle(captures):
    assert set(utilizations((captures / "gpu/smi-xml/a100-40gb-mig-510.xml").read_text())) == {None}


def test_a_csv_gives_the_utilization_with_or_without_its_unit():
    rows = ["index, utilization.gpu [%]", "0, 97 %", "1, 4", "2, [N/A]", "3, 250 %"]
    assert utilizations("\n".join(rows) + "\n") == [97, 4, None, None]
