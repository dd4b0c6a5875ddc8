"""What several of the commands' tests share."""

import subprocess
import sys
from pathlib import Path

# A fleet of one host that refuses every connection.
STATIC_FLEET = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1:1"]\n'
# Text that would add a fleet to a config, or drive a terminal, if it were not escaped.
HOSTILE = 'x"\n[[fleet]]\nmode = "repair" # \\ \x1b[2J\u202e $(id) [*]'


def actions(lab):
    """Each call that changed a machine, in order, as (call, machine)."""
    return [(call.name, call.machine) for call in lab.actions]


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def run_listing_imports(*arguments, cwd=None):
    """The finished process, and the names of the modules that it loaded."""
    command = [sys.executable, "-X", "importtime", "-m", "fleetwatch", *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return result, {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
