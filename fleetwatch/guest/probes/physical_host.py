"""The name of an Azure VM's physical host, which Hyper-V may put in the guest's KVP store.

Azure does not document this, so a missing name gives no finding.
"""

from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, assign, find_lines, with_bookmark
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord

_BOOKMARK = "physical_host"
_ARRIVES_WITHIN = 600  # seconds of uptime; the guest's KVP daemon may start after sshd

# The store is read once in a boot, so other probes start no process. Each of its records is a
# 512-byte key and a 2,048-byte value, padded with NULs. The file is on the OS disk, so one that is
# older than this boot's /dev/null names an earlier host, or the one that the image was made on.
_SCRIPT = r"""
pool=$root/var/lib/hyperv/.kvp_pool_3
if [ "$boot" != "$read_in" ] && [ -s "$pool" ] && [ ! "$pool" -ot "$root/dev/null" ]; then
    echo read
    head -c 256000 "$pool" | tr '\000\n' '  ' | fold -b -w 2560 |
        sed -n 's/^PhysicalHostName  *\([^ ]*\).*/| \1/p'
    echo
fi
"""


def physical_host_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if record.machine.cloud == "azure":
        read_in = record.bookmarks.get(_BOOKMARK, "")
        yield Probe("the physical host", assign(read_in=read_in) + _SCRIPT, _parse, instant=True)


def _parse(text: str, result: ProbeResult) -> ProbeResult:
    if names := find_lines(r"\| ([\w.-]{1,100})", text):
        return with_bookmark(replace(result, physical_host=names[-1][1]), _BOOKMARK)
    has_none = find_lines("read", text) and (result.uptime or 0) > _ARRIVES_WITHIN
    return with_bookmark(result, _BOOKMARK) if has_none else result
