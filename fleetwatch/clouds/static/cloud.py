"""Hosts from a list. They are taken to be running, and only the user's commands act on them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch import shell
from fleetwatch.clouds.protocol import CloudError, Listing
from fleetwatch.clouds.static.fleet import StaticFleet
from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.operation import Failure, Operation, Progress, Trouble
from fleetwatch.model.trace import Trace
from fleetwatch.shell.actions import ACTIONS, failure_of
from fleetwatch.shell.runner import GRACE, Runner

_KEYS = {action: key for key, action in ACTIONS.items()}
_QUICK = 1.0  # seconds; a command that takes longer is polled, by this process or the next
_UNHEARD = Failure(Trouble.UNCERTAIN, "Unheard", "how its command ended is not known on this host")
_NEVER_RAN = (126, 127)  # as the shell exits


class StaticHosts:
    def __init__(self, fleet: StaticFleet, runner: Runner) -> None:
        self._fleet, self._runner = fleet, runner
        given = {Action.REBOOT: fleet.reboot, Action.REDEPLOY: fleet.move}
        self._commands = {action: command for action, command in given.items() if command}

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        return {
            self._fleet.name: [self._machine(*each) for each in self._fleet.hosts_by_id.items()]
        }

    async def get(self, machine: Machine) -> Machine | None:
        return self._machine(machine.id, machine.name)

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        if action not in self._commands:
            raise CloudError(Failure(Trouble.UNSUPPORTED, "StaticHost", machine.why_not))
        key = _KEYS[action]
        bare = replace(machine, private_address=parse_host(machine.name).host)
        try:
            run = await self._runner.run(
                key,
                self._commands[action],
                self._fleet,
                shell.variables(key, self._fleet, bare, {"action": action}),
                machine=machine.name,
                machine_id=machine.id,
                patience=_QUICK,
            )
        except OSError as error:
            message = f"the {key} command could not be run: {error.strerror}"
            raise CloudError(Failure(Trouble.WRONG_STATE, "NotRun", message)) from None
        if run.result is None:
            return f"{run.id} {time.time() + run.limit + GRACE:.0f}"
        if run.result.succeeded:
            return None
        failure = failure_of(run)
        never_ran = run.result.status in _NEVER_RAN
        raise CloudError(replace(failure, kind=Trouble.UNSUPPORTED) if never_ran else failure)

    async def poll(self, token: str) -> Operation:
        run_id, ends_by = token.split()
        run = await self._runner.collect(run_id)
        if run is None:  # another replica began it, and it is surely over only after its limit
            is_over = time.time() > float(ends_by)
            return Operation(Progress.FAILED, _UNHEARD) if is_over else Operation(Progress.RUNNING)
        if run.result is None:
            return Operation(Progress.RUNNING)
        if run.result.succeeded:
            return Operation(Progress.SUCCEEDED)
        return Operation(Progress.FAILED, failure_of(run))

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        return ()

    async def close(self) -> None:
        pass

    def _machine(self, machine_id: str, host: str) -> Machine:
        lacking = " or ".join(key for action, key in _KEYS.items() if action not in self._commands)
        why_not = f", and its fleet has no {lacking} command" if lacking else ""
        return Machine(
            id=machine_id,
            name=host,
            cloud="static",
            ref=machine_id,
            power=Power.RUNNING,
            private_address=host,
            public_address=host,
            can=frozenset(self._commands),
            why_not=f"it is a static host{why_not}",
        )
