"""The hardware that a lab guest shows besides its NVIDIA cards, and the faults that it can have."""

import shutil
from typing import Literal

from fleetwatch.lab.guest_disk import Sysroot
from fleetwatch.lab.model import LabError

# The vendor, class and device id of an MI300X and of a Trainium.
_ACCELERATORS = {
    "amd": ("0x1002", "0x120000", "0x74a1"),
    "neuron": ("0x1d0f", "0x088000", "0x7164"),
}
_NVSWITCH = ("0x10de", "0x068000", "0x1af1")
_PCI = "sys/bus/pci/devices"


class Devices:
    """Writes a guest's /sys. What it writes stays through reboots, unless a method says not."""

    def __init__(self, system: Sysroot) -> None:
        self._system = system

    def add_accelerators(self, maker: Literal["amd", "neuron"], count: int = 1) -> None:
        for index in range(count):
            self._add_to_bus(_accelerator(index), *_ACCELERATORS[maker])
            if maker == "amd":
                self.set_amd_errors(index)

    def remove_accelerator(self, index: int = 0) -> None:
        shutil.rmtree(self._system.root / self._existing(_accelerator(index)))

    def set_amd_errors(self, index: int = 0, *, uncorrectable: int = 0, corrected: int = 0) -> None:
        counters = f"{self._existing(_accelerator(index))}/ras/umc_err_count"
        self._system.write(counters, f"ue: {uncorrectable}\nce: {corrected}\n")

    def set_link_widths(self, *lanes: int) -> None:
        """The PCIe width of each NVIDIA card, in order."""
        for index, width in enumerate(lanes):
            card = self._existing(f"{_PCI}/{index + 2:04x}:00:00.0")
            self._system.write(f"{card}/current_link_width", f"{width}\n")

    def set_port(
        self, index: int = 0, *, up: bool = True, rate: int = 400, drops: int = 0, efa: bool = False
    ) -> None:
        """Add or change an InfiniBand or EFA port. `drops` is its count of lost links."""
        files = {
            "link_layer": "Unknown" if efa else "InfiniBand",
            "state": "4: ACTIVE" if up else "1: DOWN",
            "phys_state": "5: LinkUp" if up else "2: Polling",
            "rate": f"{rate} Gb/sec (4X NDR)",
        }
        if not efa:
            files["counters/link_downed"] = str(drops)
        adapter = f"efa_{index}" if efa else f"mlx5_{index}"
        for name, text in files.items():
            self._system.write(f"sys/class/infiniband/{adapter}/ports/1/{name}", f"{text}\n")

    def set_fabric_manager(self, state: str, *, after_reboot: str = "active") -> None:
        """Add an NVSwitch, and give its service a state of systemd's, such as "failed"."""
        self._add_to_bus(f"{_PCI}/0100:00:00.0", *_NVSWITCH)
        self._system.write("var/units/nvidia-fabricmanager", f"{after_reboot}\n")
        self._system.write("run/boot/nvidia-fabricmanager", f"{state}\n")

    def set_nvlinks(self, *links_up: int) -> None:
        """How many of its 12 NVLinks each card shows as active, until the next boot."""
        lines = []
        for index, up in enumerate(links_up):
            lines.append(f"GPU {index}: NVIDIA A100-SXM4-80GB (UUID: GPU-{index})\n")
            states = ("25 GB/s" if link < up else "<inactive>" for link in range(12))
            lines += (f"\t Link {link}: {state}\n" for link, state in enumerate(states))
        self._system.write("run/boot/nvlinks", "".join(lines))

    def _add_to_bus(self, device: str, vendor: str, pci_class: str, model: str) -> None:
        for name, text in {"vendor": vendor, "class": pci_class, "device": model}.items():
            self._system.write(f"{device}/{name}", f"{text}\n")

    def _existing(self, device: str) -> str:
        if not (self._system.root / device).is_dir():
            raise LabError("the machine has no such card; add it first")
        return device


def _accelerator(index: int) -> str:
    return f"{_PCI}/0000:{index + 0x10:02x}:00.0"
