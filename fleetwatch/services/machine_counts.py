"""Some machines in a few words."""

from collections.abc import Sequence

from fleetwatch import clouds
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.text import plural


def count_machines(machines: Sequence[Machine]) -> str:
    if not any(map(clouds.is_in_a_cloud, machines)):
        return plural(len(machines), "host")  # nothing more is known of them
    spot = sum(machine.spot for machine in machines)
    gpu = sum(machine.has_gpu for machine in machines)
    running = sum(machine.power is Power.RUNNING for machine in machines)
    return f"{plural(len(machines), 'machine')}: {spot:,} spot, {gpu:,} GPU, {running:,} running"
