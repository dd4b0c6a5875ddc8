"""Visit a job's members over SSH."""

import asyncio
import re
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress

import asyncssh

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest.jobs import LaunchTarget, scripts
from fleetwatch.model.jobs import FoundLaunch, LaunchState, MemberCall, MemberReply
from fleetwatch.model.machine import Machine
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.text import plain

_MOST_LONG_WATCHES = 128  # each holds a connection; the members beyond them are polled
_QUIET = 5  # a script writes every second, and a machine that is switched off sends no reset
_LOG_BYTES = 1 << 20
_KEPT_BYTES = _LOG_BYTES + 4096


class SshLauncher:
    def __init__(self, client: SshClient) -> None:
        self._client = client
        self._vigils = asyncio.Semaphore(_MOST_LONG_WATCHES)

    async def call(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        if call is not MemberCall.WATCH or not seconds:
            return await self._visit(call, target, seconds)
        if self._vigils.locked():
            return await self._visit(call, target, 0)
        async with self._vigils:
            return await self._visit(call, target, seconds)

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[FoundLaunch] | None:
        """On the probes' connection, so that it costs no login."""
        nonce = secrets.token_hex(8)
        script = scripts.search_script(machine, jobs, nonce)
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
            output = await self._client.run(machine.id, endpoint, fleet.ssh, script)
        except (ValueError, SshError):
            return None
        return scripts.parse_search(output.text, nonce)

    async def log(self, target: LaunchTarget, lines: int) -> tuple[str, str | None]:
        """The end of a launch's output, as it came, and why that could not be had."""
        nonce = secrets.token_hex(8)
        script = scripts.log_script(target, lines, _LOG_BYTES, nonce)
        word, text = await self._run(target, script, nonce, 0)
        if word.found is not LaunchState.OVER:
            return "", word.detail or "the machine does not have this launch's log"
        return text.partition(f"{nonce}\n")[2], None

    async def _visit(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        nonce = secrets.token_hex(8)
        script = scripts.call_script(call, target, seconds, nonce)
        word, _ = await self._run(target, script, nonce, seconds + scripts.KILL_SECONDS)
        return word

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
        return parse_reply(text, nonce)


async def _listen(
    connection: asyncssh.SSHClientConnection, script: str, seconds: float, slack: float
) -> str:
    received, loop = bytearray(), asyncio.get_running_loop()
    deadline = loop.time() + seconds + slack
    with suppress(OSError, asyncssh.Error):  # what arrived then lacks its answer
        async with asyncio.timeout(slack) as limit:
            process = await connection.create_process(
                "sh -s", input=script.encode(), stderr=asyncssh.DEVNULL, encoding=None
            )
            while chunk := await process.stdout.read(1 << 16):
                received += chunk
                del received[:-_KEPT_BYTES]
                quiet = _QUIET if chunk.isspace() else slack
                limit.reschedule(min(loop.time() + quiet, deadline))
    return received.decode(errors="replace")


def parse_reply(text: str, nonce: str) -> tuple[MemberReply, str]:
    """The script's answer, and all that came before it."""
    found = "|".join(LaunchState)
    match = re.search(rf"\n{nonce} ({found}) (-|\d{{1,3}}) ([01]) (-?\d{{1,10}}) (.*)\n", text)
    if match is None:
        return MemberReply(LaunchState.SILENT, detail="the connection ended before it answered"), ""
    status = None if match[2] == "-" else int(match[2])
    age = max(int(match[4]) - 1, 0)  # in whole seconds, so it may be up to one too high
    word = MemberReply(LaunchState(match[1]), status, match[3] == "1", age, plain(match[5]))
    return word, text[: match.start()]
