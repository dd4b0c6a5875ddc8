import re

from fleetwatch.guest import nvidia
from fleetwatch.model.health import ProbeResult
from tests.guest.probes.guest import codes


def show(guest, xml):
    guest.write("report", xml)
    guest.install("nvidia-smi", 'cat "$HOME/report"')
    return guest.probe()


def test_trimming_changes_no_reading(guest, captures):
    for file in sorted((captures / "gpu" / "smi-xml").glob("*.xml")):
        trimmed = show(guest, file.read_bytes())
        whole = nvidia.read(file.read_text(), 0, ProbeResult())
        assert (trimmed.gpus, trimmed.symptoms) == (whole.gpus, whole.symptoms), file.name


def test_a_report_is_parsed_again_only_when_more_than_its_gauges_move(guest, captures):
    xml = (captures / "gpu/smi-xml/t4-595-one-corrected.xml").read_text()
    first = show(guest, xml)
    busier = re.sub(r">[\d.]+ (C|W|%|MiB|MHz|us|KB/s)<", r">77 \1<", xml)
    later = show(guest, busier.replace("<timestamp>Fri", "<timestamp>Sat").replace(">P0<", ">P8<"))
    assert later.gpus[0].volatile is first.gpus[0].volatile  # a new parse makes new objects
    assert (first.gpus[0].utilization, later.gpus[0].utilization) == (0, 77)
    assert "gpu_temp>" not in guest.output

    (faulty,) = show(guest, xml.replace("<dram_uncorrectable>0", "<dram_uncorrectable>2")).gpus
    assert faulty.volatile != first.gpus[0].volatile
    assert show(guest, xml.replace(">P0<", ">GPU is lost<")).gpus[0].lost
    for _ in range(2):
        cut = show(guest, xml[:-100])
        assert (cut.gpus, codes(cut)) == (None, ["smi.incomplete"])


def test_a_quick_nvidia_smi_needs_no_file_and_no_waiting(guest, captures):
    for program in ("sleep", "mktemp", "id"):
        guest.install(program, "echo >>calls")
    assert show(guest, (captures / "gpu/smi-xml/a10-vgpu-clean.xml").read_bytes()).gpus
    assert not guest.calls("calls")
    assert not list((guest.root / "tmp").iterdir())


def test_bookmarks_stand_still_while_nothing_happens(guest):
    guest.append("job.log", "step 1\n")
    guest.keys = {"logs": "~/*.log", "check": [{"name": "c", "command": "date"}]}
    first = guest.probe().bookmarks
    guest.set_uptime(9000)
    guest.log_kernel("eth0: link up")
    assert guest.probe().bookmarks == first
    assert set(first) == {"kernel", "logs", "check.c"}
