"""Runs the real script under a real shell, and keeps bookmarks as the daemon does."""

import shlex
import subprocess
from dataclasses import replace

from fleetwatch.clouds.static import StaticFleet
from fleetwatch.guest import prober, probes
from fleetwatch.guest.prober import ParseCache
from fleetwatch.lab.guest_disk import Sysroot
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.rules import rule_for
from fleetwatch.ssh.client import SshOutput

NONCE = "0123456789abcdef"
RECORD = MachineRecord("rack", Machine("id", "gpu1", "static", "id", Power.RUNNING))
XID = "NVRM: Xid (PCI:0000:01:00): {}, pid=1, name=python, something happened"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
CARD = "<gpu><ecc_errors>N/A</ecc_errors></gpu>"
REPORT = f"<nvidia_smi_log>{CARD}{CARD}</nvidia_smi_log>"


def fleet(**keys):
    return StaticFleet(name="rack", cloud="static", hosts=("gpu1",), **keys)


def codes(report):
    found = [symptom.code for symptom in (*report.symptoms, *report.logged)]
    assert all(map(rule_for, found))
    return found


class Guest(Sysroot):
    """A machine's files in a folder. A script that runs `hang` waits until `release`."""

    def __init__(self, root, tools):
        super().__init__(root)
        self.boot()
        self.set_uptime(7200)
        self.record, self.keys, self.parse_cache = RECORD, {}, ParseCache()
        self.env = {"PATH": f"{self.bin}:{tools}", "HOME": root, "FLEETWATCH_SYSROOT": root}
        self._gate = self.write("gate", "")
        self.hang = f"while [ -e {shlex.quote(str(self._gate))} ]; do sleep 0.05; done"

    def release(self):
        self._gate.unlink(missing_ok=True)

    def probe(self, **keys):
        settings = fleet(**self.keys | keys)
        self.parts, timeout = probes.probes_for(self.record, settings), settings.ssh.probe_timeout
        self.output = subprocess.run(
            ["sh", "-s"],
            input=prober.build_script(self.parts, NONCE, timeout).encode(),
            env=self.env,
            cwd=self.root,
            capture_output=True,
            timeout=60,
        ).stdout.decode(errors="replace")
        report = prober.read_output(
            SshOutput(self.output), self.parts, NONCE, timeout, self.parse_cache
        )
        bookmarks = {**self.record.bookmarks, **report.bookmarks}
        self.record = replace(self.record, bookmarks=bookmarks, boot_id=report.boot_id)
        return report

    def codes(self, **keys):
        return codes(self.probe(**keys))

    def append(self, name, text):
        (self.root / name).parent.mkdir(exist_ok=True)
        with (self.root / name).open("a") as file:
            file.write(text)

    def calls(self, name):
        """How often a script ran `echo >>NAME`."""
        path = self.root / name
        return path.read_text().count("\n") if path.exists() else 0
