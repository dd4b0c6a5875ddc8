"""Run `drain` or `ready` on a guest."""

import math
import re
import secrets
import shlex
import time
from collections.abc import Mapping

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest import identity
from fleetwatch.model.hooks import HookResult, result_of
from fleetwatch.model.machine import Machine
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.redaction import redact

_KILL_AFTER = 2
_TIMED_OUT = (124, 137)  # as `timeout` exits, but so can a hook
_TAIL_BYTES = 32_000  # far more than is logged, since a secret that is cut cannot be recognised

# The output goes to a file, not the channel: a worker that the hook leaves running would keep
# the channel open. The file is unlinked at once, so nothing stays behind.
_SCRIPT = """\
main() {{
{identity}
[ -z "$another" ] || {{ printf '\n{nonce} another %s\n' "$another"; return; }}
{exports}
exec 3>/dev/null 4</dev/null
file=$(mktemp) && exec 3>>"$file" 4<"$file" && rm -f "$file"
limit=; command -v timeout >/dev/null && limit='timeout -k {kill_after} {seconds}'
$limit sh -c {command} >&3 2>&3 3>&- 4<&-
printf '\\n{nonce} %s\\n' "$?"
tail -c {tail_bytes} <&4
}}
main </dev/null
"""


async def run(
    client: SshClient, machine: Machine, fleet: Fleet, command: str, variables: Mapping[str, str]
) -> HookResult:
    nonce, seconds = secrets.token_hex(8), math.ceil(fleet.hook_timeout)
    script = _SCRIPT.format(
        exports="\n".join(f"export {name}={shlex.quote(text)}" for name, text in variables.items()),
        command=shlex.quote(command),
        seconds=seconds,
        kill_after=_KILL_AFTER,
        tail_bytes=_TAIL_BYTES,
        nonce=nonce,
        identity=identity.lookup(machine),
    )
    settings = fleet.ssh.model_copy(update={"probe_timeout": seconds + 2 * _KILL_AFTER})
    began = time.monotonic()
    try:
        endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        output = await client.run(machine.id, endpoint, settings, script)
    except ValueError:
        return HookResult(None, "could not be run: the machine has no address")
    except SshError as error:
        return HookResult(None, f"could not be run: {error}")
    if another := re.search(rf"^{nonce} another (.*)", output.text, re.MULTILINE):
        return HookResult(None, f"could not be run: {identity.complaint(another[1])}")
    ended = re.search(rf"^{nonce} (\d+)\n", output.text, re.MULTILINE)
    if ended is None and not output.timed_out:
        return HookResult(None, "lost its connection before it ended")
    status = int(ended[1]) if ended else None
    if status in _TIMED_OUT and time.monotonic() >= began + seconds:
        status = None
    return result_of(
        status, redact(output.text[ended.end() :]) if ended else "", fleet.hook_timeout
    )
