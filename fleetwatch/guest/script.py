"""Join the probes into one script, and split what comes back. Nothing is left on the guest."""

import math
from collections.abc import Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import boot, pci, smi
from fleetwatch.guest.probe import Probe, with_symptom
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain, span
from fleetwatch.ssh.client import Output

PROBES = (boot.PROBE, pci.PROBE, smi.PROBE)

# The shell must have read all of this before any command can eat its standard input.
_FRAME = """\
main() {{
export LC_ALL=C
root=${{FLEETWATCH_SYSROOT:-}}
limited() {{
    if command -v timeout >/dev/null; then timeout -k 1 {seconds} "$@"; else "$@"; fi
}}
{sections}
}}
main </dev/null 2>/dev/null
"""
_SECTION = """\
printf '\\n%s\\n' '{nonce} begin {name}'
{script}
printf '\\n%s\\n' '{nonce} end {name}'
"""


def _probes(fleet: Fleet) -> Sequence[Probe]:
    return [probe for probe in PROBES if probe.applies(fleet)]


def build(fleet: Fleet, nonce: str) -> str:
    sections = "".join(
        _SECTION.format(nonce=nonce, name=probe.name, script=probe.script.strip())
        for probe in _probes(fleet)
    )
    return _FRAME.format(seconds=math.ceil(fleet.ssh.probe_timeout * 2 / 3), sections=sections)


def read(output: Output, fleet: Fleet, nonce: str) -> Report:
    """A section counts only between its markers, so login chatter and cut-off text never do."""
    report = Report()
    for probe in _probes(fleet):
        rest = output.text.partition(f"\n{nonce} begin {probe.name}\n")[2]
        section, ended, _ = rest.partition(f"\n{nonce} end {probe.name}\n")
        if not ended:
            return with_symptom(report, *_why_unfinished(output, probe, fleet, nonce))
        report = probe.parse(section, report)
    return report


def _why_unfinished(output: Output, probe: Probe, fleet: Fleet, nonce: str) -> tuple[str, str]:
    if output.timed_out:
        limit = span(fleet.ssh.probe_timeout)
        return "probe.timeout", f"the probe was still in its {probe.name} part after {limit}"
    if nonce not in output.text:
        said = plain(output.text, 200) or "nothing"
        return "probe.incomplete", f"the login did not run the probe, and said: {said}"
    return "probe.incomplete", f"the probe's output is cut off or too long in its {probe.name} part"
