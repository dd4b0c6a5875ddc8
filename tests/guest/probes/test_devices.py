"""Accelerators, links and the fabric, from the guest's files to the findings."""

import pytest

from fleetwatch.lab.guest_devices import Devices
from fleetwatch.policy.diagnose import diagnose_alone
from tests.guest.probes.guest import CARD, REPORT


@pytest.fixture
def devices(guest):
    return Devices(guest)


def add_cards(guest, count, report=REPORT):
    for index in range(count):
        guest.write(f"sys/bus/pci/devices/{index + 2:04x}:00:00.0/vendor", "0x10de\n")
        guest.write(f"sys/bus/pci/devices/{index + 2:04x}:00:00.0/class", "0x030200\n")
    links = '"$HOME/run/boot/nvlinks"'
    guest.install("nvidia-smi", f"if [ $1 = nvlink ]; then cat {links}; else echo '{report}'; fi")


def verdicts(guest, **keys):
    return {found.code: found.verdict for found in diagnose_alone(guest.probe(**keys))}


@pytest.mark.parametrize(("maker", "name"), [("amd", "8 AMD GPUs"), ("neuron", "8 Neuron devices")])
def test_other_accelerators_are_counted_and_never_healthy(guest, devices, maker, name):
    devices.add_accelerators(maker, 8)
    (finding,) = diagnose_alone(guest.probe())
    assert (finding.code, finding.verdict) == ("gpu.not_judged", "warn")
    assert finding.message.startswith(f"it has {name}: ")
    devices.remove_accelerator(3)
    guest.boot()
    assert verdicts(guest) == {"gpu.missing": "move", "gpu.not_judged": "warn"}
    assert verdicts(guest, gpus=7) == {"gpu.not_judged": "warn"}
    assert verdicts(guest, gpus=0) == {}


def test_amds_uncorrectable_count_is_a_fault_and_its_corrected_count_is_not(guest, devices):
    devices.add_accelerators("amd", 2)
    devices.set_amd_errors(0, corrected=90)
    devices.set_amd_errors(1, uncorrectable=2)
    guest.write("sys/bus/pci/devices/0000:11:00.0/ras/aca_gfx", "ue: 1\nce: 0\nde: 0\n")
    fault, _ = diagnose_alone(guest.probe())
    assert (fault.code, fault.verdict) == ("amd.uncorrectable", "move")
    assert fault.evidence == {"bus_id": "0000:11:00", "count": 3}


def test_a_display_beside_nvidias_cards_is_no_accelerator(guest):
    add_cards(guest, 2)
    guest.write("sys/bus/pci/devices/0000:70:00.0/vendor", "0x1002\n")
    guest.write("sys/bus/pci/devices/0000:70:00.0/class", "0x030000\n")
    assert verdicts(guest) == {}


def test_only_a_link_that_is_narrower_than_its_peers_warns(guest, devices):
    add_cards(guest, 2)
    for harmless in ((8, 8), (16, 0), (16, 255)):
        devices.set_link_widths(*harmless)
        assert guest.codes() == []
    devices.set_link_widths(16, 4)
    (symptom,) = guest.probe().symptoms
    assert symptom.code == "pcie.narrow"
    assert symptom.evidence == {"bus_id": "0003:00:00", "width": 4, "expected": 16}


@pytest.mark.parametrize("efa", [False, True])
def test_a_port_that_is_slow_or_down_warns(guest, devices, efa):
    devices.set_port(0, efa=efa)
    devices.set_port(1, efa=efa)
    assert guest.codes(infiniband_ports=2) == []
    devices.set_port(1, rate=100, efa=efa)
    assert guest.codes() == ["network.slow_link"]
    devices.set_port(1, up=False, rate=10, efa=efa)
    assert guest.codes() == ["host.infiniband_down"]


def test_a_port_on_another_kind_of_board_may_be_slower(guest, devices):
    for index, rate in enumerate((400, 200)):
        devices.set_port(index, rate=rate)
        guest.write(f"sys/class/infiniband/mlx5_{index}/board_id", f"MT_{rate}\n")
    assert guest.codes() == []


def test_three_new_drops_are_a_flap_for_a_day(guest, devices):
    flap = ["network.link_flap"]
    steps = [(40, 7200, []), (42, 7300, []), (43, 7400, flap), (43, 90_000, flap), (44, 99_000, [])]
    for drops, uptime, expected in steps:
        devices.set_port(drops=drops)
        guest.set_uptime(uptime)
        assert guest.codes() == expected


def test_a_fabric_manager_matters_only_beside_an_nvswitch(guest, devices):
    add_cards(guest, 2)
    guest.write("var/units/nvidia-fabricmanager", "failed\n")
    assert verdicts(guest) == {}
    devices.set_fabric_manager("failed")
    assert verdicts(guest) == {"gpu.fabric_down": "reboot"}
    guest.write("proc/driver/nvidia/params", "ModifyDeviceFiles: 1\nNvLinkDisable: 1\n")
    assert verdicts(guest) == {}


def test_a_fabric_manager_outside_systemd_is_found_by_its_process(guest, devices):
    add_cards(guest, 2)
    devices.set_fabric_manager("inactive")
    assert verdicts(guest) == {}  # we may be in a container, and unable to see it
    guest.write("proc/2/comm", "kthreadd\n")
    assert verdicts(guest) == {"gpu.fabric_down": "reboot"}
    guest.write("proc/900/comm", "nv-fabricmanage\n")
    assert verdicts(guest) == {}


def test_nvlinks_that_a_driver_option_switches_off_need_no_reboot(guest, devices):
    add_cards(guest, 2)
    devices.set_nvlinks(0, 0)
    guest.write("proc/driver/nvidia/params", "ModifyDeviceFiles: 1\nNvLinkDisable: 1\n")
    assert verdicts(guest) == {}


def test_inactive_nvlinks_on_every_card_need_a_reboot_unless_mig_is_on(guest, devices):
    add_cards(guest, 2)
    devices.set_nvlinks(0, 0)
    assert verdicts(guest) == {"nvlink.all_down": "reboot"}
    sliced = CARD.replace("<gpu>", "<gpu><mig_mode><current_mig>Enabled</current_mig></mig_mode>")
    add_cards(guest, 2, REPORT.replace(CARD, sliced))
    assert verdicts(guest) == {}
