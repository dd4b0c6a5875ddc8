"""Call a job's members over SSH."""

import asyncio
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress

import asyncssh

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest.jobs import LaunchTarget, progress, scripts
from fleetwatch.model.jobs import FoundLaunch, LaunchState, MemberCall, MemberReply
from fleetwatch.model.machine import Machine
from fleetwatch.model.stalls import ProgressReading
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError

_MOST_LONG_WATCHES = 128  # each holds a connection open; any further members are polled
# Seconds of silence after which a waiting script counts as lost. It writes every second, and a
# machine that is switched off sends no TCP reset.
_QUIET = 5
_LOG_BYTES = 1 << 20
_KEPT_BYTES = _LOG_BYTES + 4096


class SshLauncher:
    """A `JobLauncher` that runs `scripts` over SSH."""

    def __init__(self, client: SshClient) -> None:
        self._client = client
        self._long_watches = asyncio.Semaphore(_MOST_LONG_WATCHES)

    async def call(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        if call is not MemberCall.WATCH or not seconds:
            return await self._call(call, target, seconds)
        if self._long_watches.locked():
            return await self._call(call, target, 0)
        async with self._long_watches:
            return await self._call(call, target, seconds)

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[FoundLaunch] | None:
        """Uses the probes' connection, so that no extra login is needed."""
        nonce = secrets.token_hex(8)
        script = scripts.search_script(machine, jobs, nonce)
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
            output = await self._client.run(machine.id, endpoint, fleet.ssh, script)
        except (ValueError, SshError):
            return None
        return scripts.parse_search(output.text, nonce)

    async def read_progress(self, target: LaunchTarget) -> ProgressReading | None:
        """Uses the probes' connection, like a search."""
        nonce, machine = secrets.token_hex(8), target.machine
        settings = target.fleet.ssh.model_copy(update={"user": target.member.user})
        script = progress.progress_script(target, nonce)
        try:
            endpoint = parse_host(settings.address_of(machine) or "")
            output = await self._client.run(machine.id, endpoint, settings, script)
        except (ValueError, SshError):
            return None
        return progress.parse_progress(output.text, nonce)

    async def log(self, target: LaunchTarget, lines: int) -> tuple[str, str | None]:
        """The raw end of a launch's output, and an error message if it could not be read."""
        nonce = secrets.token_hex(8)
        script = scripts.log_script(target, lines, _LOG_BYTES, nonce)
        reply, text = await self._run(target, script, nonce, 0)
        if reply.state is not LaunchState.OVER:
            return "", reply.detail or "the machine does not have this launch's log"
        return text.partition(f"{nonce}\n")[2], None

    async def _call(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        nonce = secrets.token_hex(8)
        script = scripts.call_script(call, target, seconds, nonce)
        reply, _ = await self._run(target, script, nonce, seconds + scripts.KILL_SECONDS)
        return reply

    async def _run(
        self, target: LaunchTarget, script: str, nonce: str, seconds: float
    ) -> tuple[MemberReply, str]:
        machine = target.machine
        settings = target.fleet.ssh.model_copy(update={"user": target.member.user})
        try:
            endpoint = parse_host(settings.address_of(machine) or "")
        except ValueError:
            return MemberReply(LaunchState.SILENT, detail="the machine has no address"), ""
        try:
            async with self._client.connection(machine.id, endpoint, settings) as connection:
                text = await _listen(connection, script, seconds, settings.probe_timeout)
        except SshError as error:
            return MemberReply(LaunchState.SILENT, detail=str(error)), ""
        return scripts.parse_reply(text, nonce)


async def _listen(
    connection: asyncssh.SSHClientConnection, script: str, seconds: float, slack: float
) -> str:
    """Run a script for at most `seconds` plus `slack`, and return the end of its output."""
    received, loop = bytearray(), asyncio.get_running_loop()
    deadline = loop.time() + seconds + slack
    # After an error the output has no answer line, which the parser reports.
    with suppress(OSError, asyncssh.Error):
        async with asyncio.timeout(slack) as timeout:
            process = await connection.create_process(
                "sh -s", input=script.encode(), stderr=asyncssh.DEVNULL, encoding=None
            )
            while chunk := await process.stdout.read(1 << 16):
                received += chunk
                del received[:-_KEPT_BYTES]
                quiet = _QUIET if chunk.isspace() else slack
                timeout.reschedule(min(loop.time() + quiet, deadline))
    return received.decode(errors="replace")
