"""What the kernel knows of the GPUs, even when nvidia-smi cannot say."""

from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report

# Class 03 is a display or 3D controller. NVSwitches and audio functions have other classes.
# A card that another driver holds, such as vfio-pci, is not nvidia-smi's to show.
_SCRIPT = """
for device in "$root"/sys/bus/pci/devices/*; do
    read -r vendor <"$device/vendor" && [ "$vendor" = 0x10de ] || continue
    [ ! -L "$device/driver" ] || [ "$device/driver" -ef "$root/sys/bus/pci/drivers/nvidia" ] ||
        continue
    read -r class <"$device/class" && echo "class $class"
done
if read -r users <"$root/sys/module/nvidia_uvm/refcnt"; then
    echo "users $users"
elif [ -d "$root/sys/module/nvidia" ] && [ ! -d "$root/sys/module/nvidia_uvm" ]; then
    echo "users 0"
fi
"""


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield Probe("the PCI bus", _SCRIPT, _parse, instant=True)


def _parse(text: str, report: Report) -> Report:
    users = find(r"users (\d{1,9})", text)
    return replace(
        report,
        pci_gpus=len(find(r"class 0x03\w*", text)),
        cuda_in_use=int(users[0][1]) > 0 if users else None,
    )
