"""`doctor`: test a set-up, and change nothing.

The checks are in `cloud`, `machines` and `host`. This module runs them side by side.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.clouds.provider import SdkExtra
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.modes import Mode
from fleetwatch.services.doctor import cloud, host
from fleetwatch.services.doctor.checks import Check, Section, Status
from fleetwatch.services.doctor.machines import check_machines
from fleetwatch.services.doctor.slurm import check_slurm
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.store import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class Doctor:
    """Tests a set-up, and changes nothing."""

    every_machine: bool  # log in to every running machine, not just a sample
    for_repair: bool  # as if every fleet were in repair mode
    send_test: bool  # send a test to each notification channel

    async def run(
        self, config: Config, config_file: Path, fleets: Sequence[Fleet]
    ) -> list[Section]:
        """A section for each of these fleets, and one for this host."""
        store_check, copy = await host.check_store(config)
        with closing(Store(copy)) as store:
            sections = await self._check_fleets(config, fleets, SshClient(store))
        this_host = [
            *host.check_files(config),
            store_check,
            *await host.check_notifications(config, send=self.send_test),
            *host.check_listen(config),
            *host.check_service(config_file, config, fleets),
        ]
        return [*sections, Section("This host", this_host)]

    async def _check_fleets(
        self, config: Config, fleets: Sequence[Fleet], client: SshClient
    ) -> list[Section]:
        # Also list the fleets that were not asked for, if they could select the same machines.
        to_list = [
            fleet
            for fleet in config.fleet
            if any(map(fleet.may_overlap, fleets)) and not _missing_extra(fleet)
        ]
        answers = await asyncio.gather(*map(cloud.list_fleet, to_list))
        listings = {fleet.name: answer for fleet, answer in zip(to_list, answers, strict=True)}

        async def section(fleet: Fleet) -> Section:
            mode = f"{fleet.mode} mode"
            if self.for_repair and not fleet.mode.may_repair:
                fleet, mode = fleet.model_copy(update={"mode": Mode.REPAIR}), "as if in repair mode"
            title = f"Fleet {fleet.name} ({fleet.cloud}, {mode})"
            return Section(title, await self._check_fleet(fleet, listings, client), fleet.name)

        try:
            return await asyncio.gather(*map(section, fleets))
        finally:
            await client.close()

    async def _check_fleet(
        self, fleet: Fleet, listings: Mapping[str, cloud.ListingResult], client: SshClient
    ) -> list[Check]:
        if extra := _missing_extra(fleet):
            hint = f"`pip install 'fleetwatch[{extra.name}]'`"
            message = f"{extra.package} is missing"
            return [Check("extras", Status.FAIL, message, hint, ExitCode.USAGE)]
        machines, warnings = listings[fleet.name].listing, listings[fleet.name].warnings
        if isinstance(machines, CloudFailure):
            rest = Check("the rest", Status.UNCHECKED, "its machines could not be listed")
            return [cloud.listing_failed(machines), rest]
        others = {
            name: result.listing
            for name, result in listings.items()
            if name != fleet.name and not isinstance(result.listing, CloudFailure)
        }
        slow = [cloud.check_rights(fleet, machines, warnings)]
        if machines and not fleet.by_api_alone:
            slow.append(check_machines(fleet, machines, client, everything=self.every_machine))
        if fleet.slurm:
            slow.append(check_slurm(fleet, machines, client))
        slow.append(cloud.check_repairs(fleet, machines))
        return [
            *await cloud.check_credentials(fleet),
            *cloud.check_selector(fleet, machines, others),
            *(check for checks in await asyncio.gather(*slow) for check in checks),
        ]


def _missing_extra(fleet: Fleet) -> SdkExtra | None:
    extra = clouds.provider_of(fleet).extra
    return extra if extra and find_spec(extra.module) is None else None
