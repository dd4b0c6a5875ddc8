"""What a probe starts on a one-GPU guest, as strace counts it. Each stand-in is one process."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetwatch.guest import prober, probes
from fleetwatch.guest.script import build_script
from fleetwatch.ssh.client import SshOutput
from tests.guest.probes.guest import CARD, NONCE, codes, fleet

STRACE = shutil.which("strace")
JOURNAL = """echo '[    1.000000] gpu1 kernel: NVRM: loading'; echo '-- cursor: s=1;i=1'"""


def count(guest):
    """The processes that the next probe starts, and the programs that they load."""
    parts, trace = probes.probes_for(guest.record, fleet()), guest.root / "trace"
    shell = shutil.which("sh", path=guest.env["PATH"])
    printed = subprocess.check_output(
        [STRACE, "-f", "-qq", "-z", "-o", trace, "-e", "trace=process", shell, "-s"],
        input=build_script(parts, NONCE, 600),
        env=guest.env,
        text=True,
    )
    result = prober.read_output(SshOutput(printed), parts, NONCE, 600)
    assert (len(result.gpus), codes(result)) == (1, [])
    calls = trace.read_text()
    processes = set(re.findall(r"^\d+", calls, re.MULTILINE))
    return len(processes) - 1, calls.count(" execve(") - 1  # less the login's own shell


def usual_count(guest):
    """On a busy machine, the count under bash is one higher now and then."""
    return min(count(guest), count(guest))


@pytest.mark.skipif(not STRACE, reason="strace is not installed")
@pytest.mark.parametrize("log", ["journal", "dmesg"])
def test_a_probe_starts_few_processes(guest, log):
    guest.install("nvidia-smi", f"echo '<nvidia_smi_log>{CARD}</nvidia_smi_log>'")
    guest.install("dmesg", "echo '[    1.000000] NVRM: loading'")
    if log == "journal":
        guest.install("journalctl", JOURNAL)
    # BusyBox's `timeout` forks twice.
    is_busybox = Path(shutil.which("sh", path=guest.env["PATH"])).resolve().name == "busybox"
    most = 13 if is_busybox else 12

    processes, programs = usual_count(guest)
    assert processes <= most
    assert programs <= 12
    guest.probe()
    processes, programs = usual_count(guest)
    assert processes <= (most - 2 if log == "journal" else most)
