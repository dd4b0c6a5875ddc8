"""Make every check, side by side, and give them in order."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.clouds.provider import Extra
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.operation import Failure
from fleetwatch.services.doctor import account, state
from fleetwatch.services.doctor.checks import Check, Section, Status
from fleetwatch.services.doctor.guests import guests
from fleetwatch.services.doctor.listen import listen
from fleetwatch.services.doctor.notifications import notifications
from fleetwatch.services.doctor.repairs import repairs
from fleetwatch.services.doctor.systemd import service
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.store import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class Doctor:
    """Tests a set-up, and changes nothing."""

    every_machine: bool  # log in to all that run, and not to a sample
    for_repair: bool  # as if every fleet were in repair mode
    send_test: bool  # to each notification channel

    async def run(
        self, config: Config, config_file: Path, fleets: Sequence[Fleet]
    ) -> list[Section]:
        """A section for each of these fleets, and one for this host."""
        store_check, copy = await state.store(config)
        with closing(Store(copy)) as store:
            sections = await self._fleets(config, fleets, SshClient(store))
        this_host = [
            *state.files(config),
            store_check,
            *await notifications(config, send=self.send_test),
            *listen(config),
            *service(config_file, config, fleets),
        ]
        return [*sections, Section("This host", this_host)]

    async def _fleets(
        self, config: Config, fleets: Sequence[Fleet], client: SshClient
    ) -> list[Section]:
        # Also those that were not asked for, if they could select the same machines.
        to_list = [
            fleet
            for fleet in config.fleet
            if any(map(fleet.may_overlap, fleets)) and not _missing_extra(fleet)
        ]
        answers = await asyncio.gather(*map(account.read, to_list))
        readings = {fleet.name: answer for fleet, answer in zip(to_list, answers, strict=True)}

        async def section(fleet: Fleet) -> Section:
            mode = f"{fleet.mode} mode"
            if self.for_repair and fleet.mode != "repair":
                fleet, mode = fleet.model_copy(update={"mode": "repair"}), "as if in repair mode"
            title = f"Fleet {fleet.name} ({fleet.cloud}, {mode})"
            return Section(title, await self._fleet(fleet, readings, client), fleet.name)

        try:
            return await asyncio.gather(*map(section, fleets))
        finally:
            await client.close()

    async def _fleet(
        self, fleet: Fleet, readings: Mapping[str, account.Reading], client: SshClient
    ) -> list[Check]:
        if extra := _missing_extra(fleet):
            hint = f"`pip install 'fleetwatch[{extra.name}]'`"
            message = f"{extra.package} is missing"
            return [Check("extras", Status.FAIL, message, hint, ExitCode.USAGE)]
        machines, warnings = readings[fleet.name].listing, readings[fleet.name].warnings
        if isinstance(machines, Failure):
            rest = Check("the rest", Status.UNCHECKED, "its machines could not be listed")
            return [account.unlisted(machines), rest]
        others = {
            name: reading.listing
            for name, reading in readings.items()
            if name != fleet.name and not isinstance(reading.listing, Failure)
        }
        slow = [account.rights(fleet, machines, warnings)]
        if machines and not fleet.by_api_alone:
            slow.append(guests(fleet, machines, client, everything=self.every_machine))
        slow.append(repairs(fleet, machines))
        return [
            *account.credentials(fleet),
            *account.selector(fleet, machines, others),
            *(check for checks in await asyncio.gather(*slow) for check in checks),
        ]


def _missing_extra(fleet: Fleet) -> Extra | None:
    extra = clouds.provider_of(fleet).extra
    return extra if extra and find_spec(extra.module) is None else None
