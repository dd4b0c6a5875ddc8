"""The report of `nvidia-smi -q -x`: an A10 vGPU on Azure, a passed-through A10G on EC2."""

import time
import uuid
from collections.abc import Mapping
from xml.etree import ElementTree

from fleetwatch.lab.model import Card, Vm
from fleetwatch.lab.util import element

_PROLOGUE = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
_NO_PAGES = {"retired_count": "N/A", "retired_pagelist": "N/A"}
_SLOWDOWNS = ("sw_power_cap", "hw_slowdown", "hw_thermal_slowdown", "sw_thermal_slowdown")


def smi_report(vm: Vm) -> str:
    log = element(
        "nvidia_smi_log",
        {
            "timestamp": time.asctime(),
            "driver_version": "550.144.03",
            "cuda_version": "12.4",
            "attached_gpus": vm.gpus,
        },
    )
    for index, card in enumerate(vm.host.cards):
        fields = _virtual(vm, index, card) if vm.cloud == "azure" else _passed_through(card)
        gpu = element("gpu", {**fields, **_common(index), **_work(vm.work)})
        gpu.set("id", f"{index + 2:08X}:00:00.0")
        log.append(gpu)
    ElementTree.indent(log, "\t")
    return f"{_PROLOGUE}{ElementTree.tostring(log, encoding='unicode')}\n"


def _virtual(vm: Vm, index: int, card: Card) -> Mapping[str, object]:
    """The hypervisor hides all of the card but its DRAM counters. The UUID is the VM's own."""
    return {
        "product_name": "NVIDIA A10-24Q",
        "product_brand": "NVIDIA RTX Virtual Workstation",
        "serial": "N/A",
        "uuid": f"GPU-{uuid.uuid5(uuid.UUID(vm.id), str(index))}",
        "gpu_virtualization_mode": {"virtualization_mode": "VGPU", "host_vgpu_mode": "N/A"},
        "vgpu_software_licensed_product": {
            "licensed_product_name": "NVIDIA RTX Virtual Workstation",
            "license_status": "Licensed (Expiry: N/A)",
        },
        "clocks_event_reasons": "N/A",
        "ecc_errors": _ecc_errors(card, sram="N/A", threshold_exceeded="N/A"),
        "remapped_rows": "N/A",
        "temperature": {"gpu_temp": "N/A"},
    }


def _passed_through(card: Card) -> Mapping[str, object]:
    return {
        "product_name": "NVIDIA A10G",
        "product_brand": "NVIDIA RTX",
        "serial": card.serial,
        "uuid": card.uuid,
        "gpu_virtualization_mode": {"virtualization_mode": "Pass-Through", "host_vgpu_mode": "N/A"},
        "clocks_event_reasons": {f"clocks_event_reason_{why}": "Not Active" for why in _SLOWDOWNS},
        "ecc_errors": _ecc_errors(card, sram="0", threshold_exceeded="No"),
        "remapped_rows": {
            "remapped_row_corr": 0,
            "remapped_row_unc": 0,
            "remapped_row_pending": "No",
            "remapped_row_failure": "No",
        },
        "temperature": {"gpu_temp": "41 C"},
    }


def _common(index: int) -> Mapping[str, object]:
    return {
        "product_architecture": "Ampere",
        "persistence_mode": "Enabled",
        "minor_number": index,
        "ecc_mode": {"current_ecc": "Enabled", "pending_ecc": "Enabled"},
        "retired_pages": {
            "multiple_single_bit_retirement": _NO_PAGES,
            "double_bit_retirement": _NO_PAGES,
            "pending_blacklist": "N/A",
            "pending_retirement": "N/A",
        },
    }


def _work(utilization: int | None) -> Mapping[str, object]:
    job = {"pid": 4242, "type": "C", "process_name": "python", "used_memory": "20480 MiB"}
    return {
        "utilization": {"gpu_util": f"{utilization or 0} %"},
        "processes": {} if utilization is None else {"process_info": job},
    }


def _ecc_errors(card: Card, *, sram: str, threshold_exceeded: str) -> Mapping[str, object]:
    quiet = {
        "sram_correctable": sram,
        "sram_uncorrectable_parity": sram,
        "sram_uncorrectable_secded": sram,
        "dram_correctable": 0,
    }
    return {
        "volatile": {**quiet, "dram_uncorrectable": card.volatile_errors},
        "aggregate": {
            **quiet,
            "dram_uncorrectable": card.lifetime_errors,
            "sram_threshold_exceeded": threshold_exceeded,
        },
    }
