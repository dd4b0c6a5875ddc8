"""The user's own commands: hooks, wherever they run, and the source of a queue's counts."""

import asyncio
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch import shell
from fleetwatch.config.settings import Fleet, QueueSettings
from fleetwatch.guest import hooks
from fleetwatch.guest.jobs.launcher import SshLauncher
from fleetwatch.model.events import Entry
from fleetwatch.model.hooks import Hook, HookResult, hook_result
from fleetwatch.model.machine import Machine
from fleetwatch.model.slurm import SlurmNode
from fleetwatch.shell.runner import CommandRunner
from fleetwatch.slurm import hooks as slurm_hooks
from fleetwatch.slurm import via
from fleetwatch.slurm.client import SlurmError
from fleetwatch.ssh.client import SshClient
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import decode, duration, plain
from fleetwatch.util.users import sudo_note

_LONGEST_LINE = 500
_LINE = re.compile(r'"?([^\s,;|"]+?)"?[\s,;|:=]+"?(\d{1,15}(?:\.\d+)?)"?')
_HOOKS_AT_ONCE = 16  # on the controller: a mass eviction must not fork thousands of shells
_SLURM_HOOKS_AT_ONCE = 8  # within sshd's default of 10 sessions, on a `via` host


class UserCommands:
    """Runs the commands in a user's config, on a guest or on the controller."""

    def __init__(self, client: SshClient, runner: CommandRunner) -> None:
        self._client, self._runner = client, runner
        self.launcher = SshLauncher(client)
        self._shells = asyncio.Semaphore(_HOOKS_AT_ONCE)
        self._slurm_hooks = asyncio.Semaphore(_SLURM_HOOKS_AT_ONCE)

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult:
        if fleet.slurm and hook in (Hook.CORDON, Hook.UNCORDON):
            async with self._slurm_hooks:
                return await slurm_hooks.run_hook(
                    via.connect(fleet, self._client), hook, fleet, facts
                )
        command, timeout = fleet.command_for(hook), fleet.timeout_for(hook)
        assert command
        variables = shell.hook_variables(hook, fleet, machine, facts)
        if hook.runs_on_guest:
            assert machine
            return await hooks.run_on_guest(
                self._client, machine, fleet, command, variables, timeout
            )
        stdin = json.dumps(facts) + "\n" if hook is Hook.ON_EVENT else ""
        try:
            async with self._shells:
                if hook is Hook.REPLACE:
                    return await self._replace(command, fleet, variables, facts)
                result = await shell.run(command, timeout, variables, stdin)
        except OSError as error:
            return HookResult(None, f"could not be run: {error.strerror}")
        ended = hook_result(result.status, redact(result.out + result.err), timeout)
        return replace(ended, summary=ended.summary + sudo_note(result.status, command, result.err))

    async def read_queue(self, queue: QueueSettings) -> Mapping[str, float] | str:
        return await read_counts(queue)

    async def read_slurm(self, fleet: Fleet) -> Sequence[SlurmNode] | str:
        try:
            return await via.connect(fleet, self._client).nodes()
        except SlurmError as error:
            return str(error)

    async def _replace(
        self, command: str, fleet: Fleet, variables: Mapping[str, str], facts: Entry
    ) -> HookResult:
        name, machine_id = facts["machine"], facts["machine_id"] or facts["machine"]
        run = await self._runner.run(
            Hook.REPLACE, command, fleet, variables, machine=name, machine_id=machine_id
        )
        return run.result or HookResult(None, "ended with no exit status")


class _Unreadable(Exception):
    """A queue's counts could not be read. The message says why."""


async def read_counts(queue: QueueSettings) -> Mapping[str, float] | str:
    """A queue's counts by worker, or why they could not be read."""
    try:
        if queue.url:
            text = await _fetch_counts(queue.url, queue.timeout)
        else:
            text = await _run_counts_command(queue)
        return parse_counts(text, queue.path)
    except TimeoutError:
        return f"no answer in {duration(queue.timeout)}"
    except (_Unreadable, OSError) as error:
        return plain(redact(str(error)))


def parse_counts(text: str, path: str | None = None) -> dict[str, float]:
    """A JSON object of numbers, or lines of a name and a number."""
    text = text.lstrip("\ufeff").strip()
    if path or text.startswith(("{", "[")):
        return _from_json(text, path)
    counts: dict[str, float] = {}
    for number, line in enumerate(filter(None, map(str.strip, text.splitlines()))):
        if len(line) <= _LONGEST_LINE and (match := _LINE.fullmatch(line)):
            counts[match[1]] = counts.get(match[1], 0) + float(match[2])
        elif number > 0 or "\n" not in text:  # the first may be a heading
            raise _Unreadable(f'"{redact(line)[:80]}" is not a worker and a count')
    return counts


def _from_json(text: str, path: str | None) -> dict[str, float]:
    try:
        found = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        raise _Unreadable("its answer is not valid JSON") from None
    for key in path.split(".") if path else ():
        if not isinstance(found, dict) or key not in found:
            raise _Unreadable(f'its answer has no "{key}"; check queue.path')
        found = found[key]
    if not isinstance(found, dict) or not all(
        isinstance(count, float) and 0 <= count < math.inf for count in found.values()
    ):
        raise _Unreadable('its answer is not like {"worker": 3}; set queue.path, or use a command')
    return found


async def _run_counts_command(queue: QueueSettings) -> str:
    assert queue.command
    result = await shell.run(queue.command, queue.timeout, {})
    if result.status is None:
        raise TimeoutError
    if result.status:
        note = sudo_note(result.status, queue.command, result.err)
        raise _Unreadable(f"its command exited {result.status}{note}: {redact(result.err)[-300:]}")
    if len(result.out) >= shell.KEPT_BYTES:
        raise _Unreadable("its answer is too long")
    return result.out


async def _fetch_counts(url: str, timeout: float) -> str:
    import aiohttp  # slow to import, and needed here only for a queue URL

    body = bytearray()
    try:
        async with (
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(timeout), trust_env=True
            ) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise _Unreadable(f"its URL answered HTTP {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) >= shell.KEPT_BYTES:
                    raise _Unreadable("its answer is too long")
    except TimeoutError:
        raise
    except (aiohttp.ClientError, ValueError) as error:
        # Some of these errors quote the URL, which may hold a token.
        is_safe = isinstance(error, aiohttp.ClientConnectorError)
        cause = str(error) if is_safe else type(error).__name__
        raise _Unreadable(f"its URL could not be read: {cause}") from None
    return decode(bytes(body))
