"""NVIDIA's fabric manager, without which CUDA cannot start on a machine that has NVSwitches.

An A100's report says nothing of it, so the service itself is looked for. systemd alone cannot say,
since Kubernetes runs it in a container, and a machine with no NVSwitch has a failed unit by design.
"""

from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find_lines
from fleetwatch.model.health import FabricManager, ProbeResult
from fleetwatch.model.machine_record import MachineRecord

# Builtins only, so a machine whose fabric manager runs starts no process for this part.
_IS_MISSING = r"""
needs_manager() {
    set -- "$root"/proc/driver/nvidia-nvswitch/devices/*
    [ "$has_nvswitch" ] || [ -e "$1" ] || return 1
    while read -r setting; do
        [ "$setting" != 'NvLinkDisable: 1' ] || return 1
    done <"$root/proc/driver/nvidia/params"
    return 0
}
is_manager() { read -r name <"$1/comm" && [ "$name" = nv-fabricmanage ]; }
has_manager() {
    read -r pid <"$root/run/nvidia-fabricmanager/nv-fabricmanager.pid"
    is_manager "$root/proc/$pid" && return
    for process in "$root"/proc/[0-9]*; do is_manager "$process" && return; done
    return 1
}
needs_manager && ! has_manager"""
# In a container, or with hidepid, we see only some of the processes, and none of the kernel's.
_SCRIPT = r"""
read -r name <"$root/proc/2/comm" && [ "$name" = kthreadd ] && echo "sees every process"
echo "unit $(systemctl is-active nvidia-fabricmanager)"
"""


def fabric_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield _PROBE


def _parse(text: str, result: ProbeResult) -> ProbeResult:
    if find_lines("unit activating", text):
        return replace(result, fabric_manager=FabricManager.STARTING)
    if find_lines("unit (active|reloading)", text):
        return result
    if find_lines("unit failed|sees every process", text):
        return replace(result, fabric_manager=FabricManager.DEAD)
    return result


_PROBE = Probe("the fabric manager", _SCRIPT, _parse, share=1 / 3, when=_IS_MISSING)
