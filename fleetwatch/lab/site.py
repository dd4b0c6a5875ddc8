"""The lab's lifetime: its folder, its servers, and how to reach them."""

import dataclasses
import fcntl
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from fleetwatch.lab.azure.api import AzureApi
from fleetwatch.lab.azure.compute import Compute
from fleetwatch.lab.azure.identity import SUBSCRIPTION
from fleetwatch.lab.batch.api import BatchApi
from fleetwatch.lab.batch.service import Batch
from fleetwatch.lab.clients import sdk_environment, toml_table
from fleetwatch.lab.ec2.api import Ec2Api
from fleetwatch.lab.ec2.instances import Instances
from fleetwatch.lab.errors import LabError
from fleetwatch.lab.gateway import Call, Gateway
from fleetwatch.lab.guests import SSH_USER, Guests
from fleetwatch.lab.serving import self_signed, serve
from fleetwatch.lab.timings import Timings
from fleetwatch.lab.vm import CloudName, Vm
from fleetwatch.lab.world import World


def private_folder(folder: Path) -> Path:
    """Where a lab keeps its own files, apart from whatever else is in its folder."""
    return folder / ".fleetwatch-lab"


class Site:
    subscription = SUBSCRIPTION
    resource_group = "tiles-rg"
    location = "uksouth"  # Azure's
    region = "us-east-1"  # EC2's
    ssh_user = SSH_USER
    guests_kind = Guests  # a benchmark may want lighter ones

    def __init__(self, folder: Path, timings: Timings | None = None, seed: int = 0) -> None:
        self.folder = Path(folder).absolute()
        self.timings = dataclasses.replace(timings or Timings())
        self.vms: dict[str, Vm] = {}
        # These two stay behind, so that a config which names them still loads.
        self.ca_file = private_folder(self.folder) / "ca.pem"
        self.ssh_key = private_folder(self.folder) / "id_ed25519"
        self._seed = seed
        self._gateway = Gateway()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            disks = self._claim_folder(stack)
            self._guests = self.guests_kind(disks, self.ssh_key, self.timings)
            stack.push_async_callback(self._guests.close)
            self._world = World(self._guests, self.timings, self.vms)
            stack.push_async_callback(self._world.tasks.close)

            self.azure = self._compute = Compute(self._world)
            self.ec2 = self._instances = Instances(self._world)
            self._clouds: dict[CloudName, Compute | Instances] = {
                "azure": self._compute,
                "ec2": self._instances,
            }
            self._azure = AzureApi(self._world, self._compute, self._gateway)
            ec2 = Ec2Api(self._world, self._instances, self._gateway)
            tls = self_signed(self.ca_file, disks / "tls.key")
            self.azure_url = await stack.enter_async_context(serve(self._azure.handle, tls))
            self.ec2_url = await stack.enter_async_context(serve(ec2.handle))
            self.batch = Batch(self.timings)
            batch = BatchApi(self.batch, self._gateway)
            self.batch_url = await stack.enter_async_context(serve(batch.handle, tls))
            stack.callback(self._gateway.clear_faults)  # lets go of hanging requests
            self._closing = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._closing.aclose()

    @property
    def ssh_port(self) -> int:
        return self._guests.port

    @property
    def environment(self) -> dict[str, str]:
        return sdk_environment(self.azure_url, self.ec2_url)

    @property
    def calls(self) -> list[Call]:
        return self._gateway.calls

    @property
    def actions(self) -> list[Call]:
        return [call for call in self.calls if call.mutating]

    @property
    def capacity(self) -> bool:
        return self._world.capacity

    @capacity.setter
    def capacity(self, available: bool) -> None:
        self._world.capacity = available

    @property
    def throttling(self) -> bool:
        return self._gateway.throttling

    @throttling.setter
    def throttling(self, on: bool) -> None:
        self._gateway.throttling = on

    @property
    def page_size(self) -> int:
        return self._gateway.page_size

    @page_size.setter
    def page_size(self, size: int) -> None:
        self._gateway.page_size = size

    def config(self, mode: str = "repair", interval: str = "1s", **fleet_keys: object) -> str:
        """TOML for fleetwatch. The keys go into every fleet, and None takes a key out."""
        ssh = {
            "user": self.ssh_user,
            "key": self.ssh_key,
            "port": self.ssh_port,
            "allowed_networks": ["127.0.0.0/8"],
        }
        tables = [toml_table(None, {"interval": interval}), toml_table("[ssh]", ssh)]
        for fleet in self._fleets():
            tables.append(toml_table("[[fleet]]", {**fleet, "mode": mode, **fleet_keys}))
        return "".join(tables)

    def _fleets(self) -> list[dict[str, object]]:
        azure: dict[str, object] = {
            "name": "tiles",
            "cloud": "azure",
            "subscription": self.subscription,
            "resource_group": self.resource_group,
            "endpoint_url": self.azure_url,
            "ca_file": self.ca_file,
        }
        ec2: dict[str, object] = {
            "name": "train",
            "cloud": "ec2",
            "region": self.region,
            "all": True,
            "endpoint_url": self.ec2_url,
        }
        batch: dict[str, object] = {
            "name": "mpi",
            "cloud": "azure-batch",
            "account_url": self.batch_url,
            "all": True,
            "ca_file": self.ca_file,
        }
        in_use: set[str] = {vm.cloud for vm in self.vms.values()}
        if self.batch.in_use:
            in_use.add("azure-batch")
        return [fleet for fleet in (azure, ec2, batch) if fleet["cloud"] in in_use]

    def _claim_folder(self, stack: AsyncExitStack) -> Path:
        """Lock the folder, and return a new one inside it: all that the lab ever deletes."""
        private = private_folder(self.folder)
        private.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = stack.enter_context((private / "lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"a lab is already running in {self.folder}; end it, or use another folder"
            raise LabError(message) from None
        disks = tempfile.TemporaryDirectory(prefix="run-", dir=private, ignore_cleanup_errors=True)
        return Path(stack.enter_context(disks))
