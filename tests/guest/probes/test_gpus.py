import re

import pytest

from fleetwatch.guest import nvidia
from fleetwatch.model.health import ProbeResult
from tests.guest.probes.guest import REPORT, codes
from tests.support.samples import sample


def show(guest, xml):
    guest.write("report", xml)
    guest.install("nvidia-smi", 'cat "$HOME/report"')
    return guest.probe()


def test_trimming_changes_no_reading_of_a_capture(guest, captures):
    for file in sorted((captures / "gpu" / "smi-xml").glob("*.xml")):
        trimmed = show(guest, file.read_bytes())
        whole = nvidia.read(file.read_text(), 0, ProbeResult())
        assert (trimmed.gpus, trimmed.symptoms) == (whole.gpus, whole.symptoms), file.name


@pytest.fixture
def xml(captures):
    return (captures / "gpu/smi-xml/t4-595-one-corrected.xml").read_text()


def test_a_capture_whose_gauges_alone_have_moved_is_not_parsed_again(guest, xml):
    first = show(guest, xml)
    busier = re.sub(r">[\d.]+ (C|W|%|MiB|MHz|us|KB/s)<", r">77 \1<", xml)
    later = show(guest, busier.replace("<timestamp>Fri", "<timestamp>Sat").replace(">P0<", ">P8<"))
    assert later.gpus[0].volatile is first.gpus[0].volatile  # a new parse makes new objects
    assert (first.gpus[0].utilization, later.gpus[0].utilization) == (0, 77)
    assert "gpu_temp>" not in guest.output


def test_a_report_is_parsed_again_when_more_than_its_gauges_move(guest, xml):
    first = show(guest, xml)
    (faulty,) = show(guest, xml.replace("<dram_uncorrectable>0", "<dram_uncorrectable>2")).gpus
    assert faulty.volatile != first.gpus[0].volatile
    assert show(guest, xml.replace(">P0<", ">GPU is lost<")).gpus[0].lost
    for _ in range(2):
        cut = show(guest, xml[:-100])
        assert cut.gpus is None
        assert codes(cut) == ["smi.incomplete"]


def test_a_quick_nvidia_smi_needs_no_file_and_no_waiting(guest, captures):
    for program in ("sleep", "mktemp", "id"):
        guest.install(program, "echo >>calls")
    assert show(guest, (captures / "gpu/smi-xml/a10-vgpu-clean.xml").read_bytes()).gpus
    assert not guest.calls("calls")
    assert not list((guest.root / "tmp").iterdir())


@pytest.mark.parametrize("name", ["two-cards.xml", "old-layout.xml"])
def test_trimming_changes_no_reading(guest, name):
    assert show(guest, sample(name)).gpus == nvidia.read(sample(name), 0, ProbeResult()).gpus
    assert "gpu_temp>" not in guest.output


def test_a_report_whose_gauges_alone_have_moved_is_not_parsed_again(guest):
    first, _ = show(guest, sample("two-cards.xml")).gpus
    later, _ = show(
        guest, sample("two-cards.xml").replace("61 %", "77 %").replace("58 C", "70 C")
    ).gpus
    assert later.volatile is first.volatile  # a new parse makes new objects
    assert later.utilization == 77


def test_only_cards_meant_for_the_nvidia_driver_are_counted(guest):
    pci = guest.root / "sys/bus/pci"
    cards = [
        ("0x030200", "nvidia"),
        ("0x030000", None),
        ("0x030200", "vfio-pci"),
        ("0x068000", None),
    ]
    for index, (kind, driver) in enumerate(cards):
        guest.write(f"sys/bus/pci/devices/{index}/vendor", "0x10de\n")
        guest.write(f"sys/bus/pci/devices/{index}/class", f"{kind}\n")
        if driver:
            (pci / "drivers" / driver).mkdir(parents=True)
            (pci / f"devices/{index}/driver").symlink_to(f"../../drivers/{driver}")
    assert guest.probe().pci_gpus == 2


def test_cuda_and_cloud_init_are_seen_at_work(guest):
    def state():
        report = guest.probe()
        return report.cuda_in_use, report.provisioning

    assert state() == (None, False)
    guest.write("sys/module/nvidia_uvm/refcnt", "2\n")
    guest.write("run/cloud-init/status.json", "{}")
    assert state() == (True, True)
    guest.write("sys/module/nvidia_uvm/refcnt", "0\n")
    guest.write("run/cloud-init/result.json", "{}")
    assert state() == (False, False)


@pytest.mark.parametrize(
    ("name", "links", "expected"),
    [
        ("A100-SXM4-80GB", (12, 12), []),
        ("A100-SXM4-80GB", (12, 11), ["nvlink.down"]),
        ("H100 80GB HBM3", (12, 0), ["nvlink.down"]),
        ("A100 80GB PCIe", (0, 0), []),
        ("A100 80GB PCIe", (12, 12, 0), []),
    ],
)
def test_nvlinks_are_judged_against_the_other_cards(guest, name, links, expected):
    for gpu, up in enumerate(links):
        guest.append("links", f"GPU {gpu}: NVIDIA {name} (UUID: GPU-{gpu})\n")
        for link in range(12):
            guest.append("links", f"\t Link {link}: {'25 GB/s' if link < up else '<inactive>'}\n")
    guest.install("nvidia-smi", f"[ $1 = nvlink ] && cat links || echo '{REPORT}'")
    assert guest.codes() == expected


@pytest.mark.parametrize(
    ("ending", "code"), [("exit 15", "gpu.lost"), ("kill -TERM $$", "smi.failed")]
)
def test_a_signal_is_not_taken_for_an_exit_status(guest, ending, code):
    guest.install("nvidia-smi", ending)
    assert guest.codes() == [code]


def test_a_hung_nvlink_query_does_not_lose_the_report(guest):
    guest.install("nvidia-smi", f"if [ $1 = nvlink ]; then {guest.hang}; else echo '{REPORT}'; fi")
    result = guest.probe(ssh={"probe_timeout": "3s"})
    assert (len(result.gpus), codes(result)) == (2, ["probe.part_lost"])


def test_a_cards_clock_is_its_present_one_and_moves_without_a_new_parse(guest, captures):
    report = (captures / "gpu/smi-xml/h100-8gpu-580.xml").read_text()
    first = show(guest, report.encode()).gpus[0]
    later = show(guest, report.replace("<sm_clock>345 ", "<sm_clock>1755 ").encode()).gpus[0]
    assert (first.clock, later.clock, later.serial) == (345, 1755, "1650000000001")
    assert (later.driver[:4], later.volatile is first.volatile) == ("580.", True)
