"""The machine's identity, boot id and uptime, and whether cloud-init has finished."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import identity
from fleetwatch.guest.probe import NoAnswer, Probe, with_symptom
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord

PROVISIONING = (
    '[ -e "$root/run/cloud-init/status.json" ] && [ ! -e "$root/run/cloud-init/result.json" ]'
)
_SCRIPT = f"""
is_another && echo "another $shown" && halt=yes
read -r seconds _ <"$root/proc/uptime"
echo "$boot $seconds"
{PROVISIONING} && echo provisioning
"""


def boot_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    script = identity.shell_function(record.machine) + _SCRIPT
    yield Probe("the boot", script, _parse, _unanswered, instant=True)


def _parse(text: str, result: ProbeResult) -> ProbeResult:
    if text.startswith("another "):
        shown = text.removeprefix("another ").partition("\n")[0]
        return with_symptom(result, "ssh.wrong_machine", identity.wrong_machine_message(shown))
    match = re.match(r"([\w-]{1,64}) (\d{1,10}(?:\.\d+)?)\s", text + "\n", re.ASCII)
    if match is None:
        return with_symptom(result, "probe.incomplete", "it gave no boot id; is it Linux?")
    provisioning = "\nprovisioning" in text
    return replace(result, boot_id=match[1], uptime=float(match[2]), provisioning=provisioning)


def _unanswered(why: NoAnswer, result: ProbeResult) -> ProbeResult:
    return with_symptom(result, "probe.incomplete", f"the probe of the boot {why}")
