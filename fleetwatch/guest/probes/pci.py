"""The PCI bus: which accelerators it holds, and whether a link is narrower than its peers'.

The kernel knows this even when nvidia-smi cannot say.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find_lines, with_bookmark, with_symptom
from fleetwatch.model.health import ProbeResult, short_bus_id
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import plural

# Class 03 is a display or 3D controller, 12 an accelerator, 02 a network adapter, and 0680 of
# NVIDIA's an NVSwitch. A card that is bound to another driver, such as vfio-pci, is not for this
# guest to use. Later parts read $has_nvswitch and $has_amd.
_SCRIPT = r"""
has_nvswitch= has_amd=
is_for() { [ ! -L "$device/driver" ] || [ "$device/driver" -ef "$root/sys/bus/pci/drivers/$1" ]; }
for device in "$root"/sys/bus/pci/devices/*; do
    read -r vendor <"$device/vendor" && read -r class <"$device/class" || continue
    model=- board=- width=-
    read -r model <"$device/device"
    case $vendor:$class:$model in
    0x10de:0x03*) is_for nvidia && kind=nvidia ;;
    0x10de:0x0680*) is_for nvidia-nvswitch && has_nvswitch=yes; false ;;
    0x1002:0x0300*) is_for amdgpu && kind=amd_display has_amd=yes ;;
    0x1002:0x03* | 0x1002:0x12*) is_for amdgpu && kind=amd has_amd=yes ;;
    0x1d0f:*:0x7[0-9]6[4-7]) kind=neuron ;;
    *:0x12*) kind=other ;;
    0x15b3:0x02*) kind=adapter ;;
    *) false ;;
    esac || continue
    read -r board <"$device/subsystem_device"
    read -r width <"$device/current_link_width"
    echo "device ${device##*/} $kind $vendor:$model:$board $width"
done
if read -r users <"$root/sys/module/nvidia_uvm/refcnt"; then
    echo "users $users"
elif [ -d "$root/sys/module/nvidia" ] && [ ! -d "$root/sys/module/nvidia_uvm" ]; then
    echo "users 0"
fi
"""
_BOOKMARK = "accelerators"
_LANES = ("1", "2", "4", "8", "12", "16", "32")  # a virtual device shows 0, 63 or 255
_MOST_NAMED = 8
_NOUNS = {
    "nvidia": "GPU",
    "amd": "AMD GPU",
    "amd_display": "AMD GPU",
    "neuron": "Neuron device",
    "other": "accelerator",
    "adapter": "network adapter",
}
_WHAT_IS_JUDGED = {
    "AMD GPU": "their number, kernel lines and error counters are judged, but not their heat, "
    "clocks, XGMI links or use",
    "Neuron device": "their number and kernel lines are judged, but not their error counters, "
    "links or use",
    "accelerator": "fleetwatch does not know this kind, so only their number is judged",
}


@dataclass(frozen=True, slots=True)
class _Device:
    """An accelerator or a network adapter."""

    address: str
    kind: str
    model: str
    lanes: int | None


def pci_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield Probe("the PCI bus", _SCRIPT, partial(_parse, record, fleet), instant=True)


def _parse(record: MachineRecord, fleet: Fleet, text: str, result: ProbeResult) -> ProbeResult:
    devices = [
        _Device(row[1], row[2], row[3], int(row[4]) if row[4] in _LANES else None)
        for row in find_lines(rf"device ([\w:.]{{1,20}}) ({'|'.join(_NOUNS)}) (\S+) (.*)", text)
    ]
    nvidia = sum(device.kind == "nvidia" for device in devices)
    # Beside NVIDIA's cards, a display or an unknown accelerator is not what the machine is for.
    kinds = ("amd", "neuron") if nvidia else ("amd", "neuron", "amd_display", "other")
    others = [device for device in devices if device.kind in kinds]
    users = find_lines(r"users (\d{1,9})", text)
    result = replace(
        result,
        pci_gpus=nvidia,
        other_accelerators=len(others),
        cuda_in_use=int(users[0][1]) > 0 if users else None,
    )
    result = _with_unjudged(others, _with_count(record, fleet, result))
    return _with_narrow_links(devices, result)


def _with_unjudged(others: Sequence[_Device], result: ProbeResult) -> ProbeResult:
    for noun, judged in _WHAT_IS_JUDGED.items():
        if count := sum(_NOUNS[device.kind] == noun for device in others):
            message = f"it has {plural(count, noun)}: {judged}"
            result = with_symptom(result, "gpu.not_judged", message, count=count)
    return result


def _with_count(record: MachineRecord, fleet: Fleet, result: ProbeResult) -> ProbeResult:
    """Compare with the config, or with the most that the machine has shown at this size."""
    found, size = result.other_accelerators, record.machine.size
    _, most, its_size = (record.bookmarks.get(_BOOKMARK) or "- 0 ").split(" ", 2)
    had = int(most) if its_size == size else 0
    if result.pci_gpus or not (found or had):
        return result
    says, expected = ("the config says", fleet.gpus) if fleet.gpus else ("it had", had)
    if found < expected:
        message = f"the PCI bus shows {plural(found, 'accelerator')} where {says} {expected}"
        result = with_symptom(result, "gpu.missing", message, found=found, expected=expected)
    return with_bookmark(result, _BOOKMARK, max(found, had), size)


def _with_narrow_links(devices: Sequence[_Device], result: ProbeResult) -> ProbeResult:
    """A link's generation is not compared, since an idle card lowers it to save power."""
    widths = defaultdict(list)
    for device in devices:
        if device.lanes:
            widths[device.model].append(device.lanes)
    widest = {model: max(lanes) for model, lanes in widths.items()}
    narrow = [device for device in devices if device.lanes and device.lanes < widest[device.model]]
    for device in narrow[:_MOST_NAMED]:
        lanes, expected = device.lanes, widest[device.model]
        message = (
            f"the {_NOUNS[device.kind]} at {device.address} has a PCIe link of width x{lanes}, "
            f"where another of its model has x{expected}"
        )
        bus_id = short_bus_id(device.address)
        result = with_symptom(
            result, "pcie.narrow", message, bus_id=bus_id, width=lanes, expected=expected
        )
    return result
