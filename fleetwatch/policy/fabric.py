"""Whether the NVLink fabric is up. Until it is, CUDA cannot start, so the machine is not fit.

The fabric takes minutes to come up after a boot. Meanwhile the machine is `unknown`: it gets no
work and no repair, and the repair that rebooted it is not yet a success.
"""

from collections.abc import Iterator

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import FabricManager, ProbeResult, Symptom
from fleetwatch.util.text import duration

COMES_UP_WITHIN = 10 * 60  # of the boot, unless the user has set `boot_grace`
_LONGEST_START = 60 * 60  # while cloud-init, which may be installing it, is still at work


def find_symptoms(result: ProbeResult, fleet: Fleet) -> Iterator[Symptom]:
    fault = _fault(result)
    if fault is None or result.uptime is None:  # `guest.saved` judges a saved file
        return
    allowed = fleet.boot_grace if "boot_grace" in fleet.model_fields_set else COMES_UP_WITHIN
    if result.provisioning:
        allowed = max(allowed, _LONGEST_START)
    if result.uptime - result.gpus_age < allowed:
        message = f"{fault.message}, which is normal for up to {duration(allowed)} after a boot"
        yield Symptom("gpu.fabric_starting", message)
    elif result.fabric_manager is FabricManager.STARTING:
        yield Symptom("gpu.fabric_starting", fault.message)  # systemd limits how long
    else:
        yield fault


def _fault(result: ProbeResult) -> Symptom | None:
    if not result.gpus:
        return None  # the fabric manager cannot start before the driver
    if result.fabric_manager is FabricManager.STARTING:
        return Symptom("gpu.fabric_down", "its NVIDIA fabric manager is still starting")
    if result.fabric_manager is FabricManager.DEAD:
        message = "its NVIDIA fabric manager is not running, so CUDA cannot start"
        return Symptom("gpu.fabric_down", message)
    if all(gpu.awaits_fabric for gpu in result.gpus):
        message = "no GPU has joined the NVLink fabric, so CUDA cannot start"
        return Symptom("gpu.fabric_down", message)
    if result.all_nvlinks_down:
        return Symptom("nvlink.all_down", "every NVLink of every GPU is inactive")
    return None
