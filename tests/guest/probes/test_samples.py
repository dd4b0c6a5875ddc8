"""Our own samples read the same through the guest's scripts, which trim and filter them."""

import pytest

from fleetwatch.guest import nvidia
from fleetwatch.model.health import ProbeResult
from tests.support.samples import sample


def show(guest, xml):
    guest.write("report", xml)
    guest.install("nvidia-smi", 'cat "$HOME/report"')
    return guest.probe().gpus


@pytest.mark.parametrize("name", ["two-cards.xml", "old-layout.xml"])
def test_trimming_changes_no_reading(guest, name):
    assert show(guest, sample(name)) == nvidia.read(sample(name), 0, ProbeResult()).gpus
    assert "gpu_temp>" not in guest.output


def test_a_report_whose_gauges_alone_have_moved_is_not_parsed_again(guest):
    first, _ = show(guest, sample("two-cards.xml"))
    later, _ = show(guest, sample("two-cards.xml").replace("61 %", "77 %").replace("58 C", "70 C"))
    assert later.volatile is first.volatile  # a new parse makes new objects
    assert later.utilization == 77


def test_the_kernels_log_loses_no_fault(guest):
    guest.write("var/dmesg", sample("kernel.log"))
    assert set(guest.codes()) == {"xid.48", "sxid.nonfatal", "kernel.off_the_bus"}
