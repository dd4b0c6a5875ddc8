"""When the serial console of a silent boot is read, and how much of it is kept."""

import re
from collections.abc import Iterable

from fleetwatch.config.settings import Fleet
from fleetwatch.model.consoles import SerialConsole
from fleetwatch.model.events import Change
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.evidence import allowed_boot_time
from fleetwatch.util.redaction import redact_with
from fleetwatch.util.text import plain

_LEAD = 60  # read this long before the boot's time is up, so that no reboot has to wait for it
_MOST_READ = 64 * 1024
_MOST_KEPT = 2000  # characters
_LONGEST_LINE = 200
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x00")  # and the padding of Azure's blob
# cloud-init prints the passwords that it makes up, each on a line of its own as "user:password".
_PASSWORD = re.compile(r"(?m)^((?:\[[ \d.]+\] cloud-init\[\d+\]: )?[\w.-]+:)\S+(?=\r*$)")


def read_due_at(record: MachineRecord, fleet: Fleet) -> float | None:
    """When to read the machine's console. None unless its boot is silent and has had no reading."""
    since = record.unanswered_since
    if since is None or record.departed or record.machine.power is not Power.RUNNING:
        return None
    if not record.is_unreachable or (record.console and record.console.unanswered_since == since):
        return None
    grace = allowed_boot_time(record, fleet)
    return since + max(grace / 2, grace - _LEAD)


def end_of(output: str, secrets: Iterable[str]) -> str:
    """The last lines, with no secrets or control characters. A guest can write anything there."""
    text = _ESCAPE_SEQUENCE.sub("", output[-_MOST_READ:])
    # Redact before cutting, or the cut could remove the words that mark a secret.
    text = redact_with(secrets, _PASSWORD.sub(r"\1***", text))
    kept: list[str] = []
    room = _MOST_KEPT
    for line in reversed(text.splitlines()):
        if line := plain(line, _LONGEST_LINE):
            room -= len(line) + 1
            if room < 0:
                break
            kept.append(line)
    return "\n".join(reversed(kept))


def note_reading(record: MachineRecord, console: SerialConsole) -> Change:
    """The reading is logged even if the machine has been rebooted meanwhile."""
    change = Change(record)
    if record.unanswered_since == console.unanswered_since:
        change = change.set(console=console)
    if not console.end:
        return change
    reason = f'its serial console ends with "{console.end.splitlines()[-1]}"'
    return change.log("machine.console", reason, evidence={"console": console.end})
