"""The user's own commands: hooks, wherever they run, and the source of a queue's counts."""

import asyncio
import json
from collections.abc import Mapping

from fleetwatch import shell
from fleetwatch.commands import counts
from fleetwatch.config.queue import Queue
from fleetwatch.config.settings import Fleet
from fleetwatch.guest import hooks
from fleetwatch.jobs.launcher import SshLauncher
from fleetwatch.model.event import Entry
from fleetwatch.model.hooks import Hook, HookResult, result_of
from fleetwatch.model.machine import Machine
from fleetwatch.shell.runner import Runner
from fleetwatch.ssh.client import SshClient
from fleetwatch.util.redaction import redact

_AT_ONCE = 16  # on the controller: a mass eviction must not fork thousands of shells


class UserCommands:
    def __init__(self, client: SshClient, runner: Runner) -> None:
        self._client, self._runner = client, runner
        self.launcher = SshLauncher(client)
        self._shells = asyncio.Semaphore(_AT_ONCE)

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult:
        command = fleet.command_for(hook)
        assert command
        variables = shell.variables(hook, fleet, machine, facts)
        if hook.runs_on_guest:
            assert machine
            return await hooks.run(self._client, machine, fleet, command, variables)
        given = json.dumps(facts) + "\n" if hook is Hook.ON_EVENT else ""
        try:
            async with self._shells:
                if hook is Hook.REPLACE:
                    return await self._replace(command, fleet, variables, facts)
                ran = await shell.run(command, fleet.hook_timeout, variables, given)
        except OSError as error:
            return HookResult(None, f"could not be run: {error.strerror}")
        return result_of(ran.status, redact(ran.out + ran.err), fleet.hook_timeout)

    async def read_queue(self, queue: Queue) -> Mapping[str, float] | str:
        return await counts.read(queue)

    async def _replace(
        self, command: str, fleet: Fleet, variables: Mapping[str, str], facts: Entry
    ) -> HookResult:
        name, machine_id = facts["machine"], facts["machine_id"] or facts["machine"]
        run = await self._runner.run(
            Hook.REPLACE, command, fleet, variables, machine=name, machine_id=machine_id
        )
        return run.result or HookResult(None, "left no word of how it ended")
