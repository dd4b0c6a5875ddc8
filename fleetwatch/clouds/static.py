"""Static hosts: machines from a list, in no cloud that fleetwatch knows.

They always count as running, so none is ever seen to stop or to be evicted. Only the user's own
`reboot` and `move` commands act on them.

Every command loads this module, so `shell`, which loads asyncio, is imported inside methods.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from fleetwatch.clouds.protocol import Cloud, CloudError, Listing
from fleetwatch.clouds.provider import (
    AskUser,
    DiscoveredMachine,
    Discovery,
    FleetKeys,
    InitOption,
    MachineGroup,
    MachinesByAction,
    Place,
    Provider,
    Right,
    trial_fleet,
)
from fleetwatch.config.hosts import Hosts
from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import Text, parse_host
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.machine import Action, Machine, Power

if TYPE_CHECKING:
    from fleetwatch.shell.runner import CommandRunner

_COMMAND_KEYS = {Action.REBOOT: "reboot", Action.REDEPLOY: "move"}
_WAIT_SECONDS = 1.0  # a command that takes longer is polled, by this process or the next
_RESULT_UNKNOWN = CloudFailure(
    ErrorKind.UNCERTAIN, "Unheard", "how its command ended is not known on this host"
)
_NEVER_RAN = (126, 127)  # the shell's exit statuses for a command that it cannot run


class StaticFleet(Fleet):
    """A [[fleet]] with cloud = "static"."""

    has_cloud = False
    has_audit_log = False

    cloud: Literal["static"]
    hosts: Hosts
    reboot: Text | None = None
    move: Text | None = None

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.name)  # each static fleet has its own commands

    @property
    def acts_by_command(self) -> bool:
        return bool(self.reboot or self.move)

    @cached_property
    def hosts_by_id(self) -> dict[str, str]:
        # One address can stand for several machines, each behind its own port.
        port = f"/{self.ssh.port}" if self.ssh.port not in (None, 22) else ""
        return {f"static:{host}{port}": host for host in self.hosts}

    def selects(self, machine: Machine) -> bool:
        return machine.id in self.hosts_by_id


class StaticCloud:
    """Stands in for a cloud: lists the fleet's hosts, and acts by running its commands."""

    def __init__(self, fleet: StaticFleet, runner: CommandRunner) -> None:
        self._fleet, self._runner = fleet, runner
        given = {Action.REBOOT: fleet.reboot, Action.REDEPLOY: fleet.move}
        self._commands = {action: command for action, command in given.items() if command}

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        hosts = self._fleet.hosts_by_id.items()
        return {self._fleet.name: [self._machine(machine_id, host) for machine_id, host in hosts]}

    async def get(self, machine: Machine) -> Machine | None:
        return self._machine(machine.id, machine.name)

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        from fleetwatch.shell import hook_variables
        from fleetwatch.shell.runner import SUPERVISOR_GRACE, command_failure

        if action not in self._commands:
            raise CloudError(CloudFailure(ErrorKind.UNSUPPORTED, "StaticHost", machine.why_not))
        key = _COMMAND_KEYS[action]
        target = replace(machine, private_address=parse_host(machine.name).host)
        try:
            run = await self._runner.run(
                key,
                self._commands[action],
                self._fleet,
                hook_variables(key, self._fleet, target, {"action": action}),
                machine=machine.name,
                machine_id=machine.id,
                wait_timeout=_WAIT_SECONDS,
            )
        except OSError as error:
            message = f"the {key} command could not be run: {error.strerror}"
            raise CloudError(CloudFailure(ErrorKind.WRONG_STATE, "NotRun", message)) from None
        if run.result is None:
            return f"{run.id} {time.time() + run.limit + SUPERVISOR_GRACE:.0f}"
        if run.result.succeeded:
            return None
        failure = command_failure(run)
        never_ran = run.result.status in _NEVER_RAN
        raise CloudError(replace(failure, kind=ErrorKind.UNSUPPORTED) if never_ran else failure)

    async def poll(self, token: str) -> Operation:
        from fleetwatch.shell.runner import command_failure

        run_id, deadline = token.split()
        run = await self._runner.collect(run_id)
        if run is None:  # another replica started the command, so we know only its deadline
            if time.time() > float(deadline):
                return Operation(OperationProgress.FAILED, _RESULT_UNKNOWN)
            return Operation(OperationProgress.RUNNING)
        if run.result is None:
            return Operation(OperationProgress.RUNNING)
        if run.result.succeeded:
            return Operation(OperationProgress.SUCCEEDED)
        return Operation(OperationProgress.FAILED, command_failure(run))

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        return ()

    async def close(self) -> None:
        pass

    def _machine(self, machine_id: str, host: str) -> Machine:
        lacking = " or ".join(
            key for action, key in _COMMAND_KEYS.items() if action not in self._commands
        )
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


class StaticDiscovery(Discovery):
    """Makes one fleet of the hosts that were typed."""

    options = (
        InitOption(
            "--host",
            "hosts",
            "HOST",
            "A host in no cloud, or a range: gpu[01-16].",
            repeats=True,
            is_required=True,
        ),
    )
    selector_keys = ("hosts",)
    suggests_all = True

    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        return [Place("the hosts", keys)]

    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        hosts = await STATIC.list_once(trial_fleet(StaticFleet, keys))
        return [DiscoveredMachine(host) for host in hosts]

    def groups(self, place: Place) -> list[MachineGroup]:
        return [MachineGroup("hosts", place.found)]


class StaticProvider(Provider[StaticFleet]):
    """Hosts from a list."""

    name = "static"
    title = "static hosts"
    fleet_class = StaticFleet
    discovery = StaticDiscovery()

    def connect(self, fleet: StaticFleet, runner: CommandRunner | None = None) -> Cloud:
        from fleetwatch.shell.runner import CommandRunner

        return StaticCloud(fleet, runner or CommandRunner())

    async def rights(
        self, fleet: StaticFleet, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        return []

    async def move_cost(self, fleet: StaticFleet, machines: Sequence[Machine]) -> str:
        return "wipes whatever your move command wipes"

    def hint_to_allow_move(self, fleet: StaticFleet, machine: Machine) -> str:
        return "give the fleet reboot and move commands"


STATIC = StaticProvider()
