"""The lab's lifetime: its folder, its servers, how to reach them, and adding machines."""

import dataclasses
import fcntl
import json
import os
import random
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from fleetwatch.lab.azure import identity
from fleetwatch.lab.azure.api import AzureApi
from fleetwatch.lab.azure.compute import Compute
from fleetwatch.lab.batch import BatchApi, BatchControls
from fleetwatch.lab.ec2.api import Ec2Api
from fleetwatch.lab.ec2.controls import ACCESS_KEY, SECRET_KEY, Ec2Controls
from fleetwatch.lab.gateway import Call, Gateway, self_signed, serve
from fleetwatch.lab.guests import SSH_USER, Guests
from fleetwatch.lab.model import ApiError, CloudName, Host, LabError, Power, Timings, Vm
from fleetwatch.lab.world import World

_AGE_WHEN_ADDED = 2 * 3600  # so that a machine does not look as if it had just booted


class LabBase:
    """The part of `Lab` that starts and stops it, and holds its machines and settings."""

    subscription = identity.SUBSCRIPTION
    resource_group = "tiles-rg"
    location = "uksouth"  # Azure's
    region = "us-east-1"  # EC2's
    ssh_user = SSH_USER
    guests_kind = Guests  # a benchmark can substitute a class of cheaper guests

    def __init__(self, folder: Path, timings: Timings | None = None, seed: int = 0) -> None:
        self.folder = Path(folder).absolute()
        self.timings = dataclasses.replace(timings or Timings())
        self.vms: dict[str, Vm] = {}
        # These two files remain after the lab ends, so that a config that names them still loads.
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

            self.azure = Compute(self._world)
            self.ec2 = Ec2Controls(self._world)
            self._clouds: dict[CloudName, Compute | Ec2Controls] = {
                "azure": self.azure,
                "ec2": self.ec2,
            }
            self._azure_api = AzureApi(self._world, self.azure, self._gateway)
            ec2 = Ec2Api(self._world, self.ec2, self._gateway)
            tls = self_signed(self.ca_file, disks / "tls.key")
            self.azure_url = await stack.enter_async_context(serve(self._azure_api.handle, tls))
            self.ec2_url = await stack.enter_async_context(serve(ec2.handle))
            self.batch = BatchControls(self.timings)
            batch = BatchApi(self.batch, self._gateway)
            self.batch_url = await stack.enter_async_context(serve(batch.handle, tls))
            # Releases the requests that a fault has left hanging.
            stack.callback(self._gateway.clear_faults)
            self._closing = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._closing.aclose()

    @property
    def ssh_port(self) -> int:
        return self._guests.port

    @property
    def environment(self) -> dict[str, str]:
        return _sdk_environment(self.azure_url, self.ec2_url)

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

    async def add(
        self,
        name: str,
        cloud: CloudName = "azure",
        *,
        spot: bool = True,
        gpus: int = 1,
        tags: Mapping[str, str] | None = None,
        running: bool = True,
        bad: bool = False,
        resource_group: str | None = None,
        subscription: str | None = None,
        region: str | None = None,
        ephemeral: bool = False,
        delete_on_eviction: bool = False,
        one_time: bool = False,
        auto_scaling: bool = False,
        instance_store: bool = False,
        stop_protected: bool = False,
    ) -> Vm:
        """Add a machine. An Azure VM whose name another group uses is keyed as GROUP/NAME."""
        group, subscription = (
            resource_group or self.resource_group,
            subscription or self.subscription,
        )
        key, namesake = name, self.vms.get(name)
        if (
            namesake
            and cloud == "azure" == namesake.cloud
            and (namesake.resource_group, namesake.subscription) != (group, subscription)
        ):
            key = f"{group}/{name}"
        if key in self.vms and self.vms[key].power is not Power.DELETED:
            raise LabError(f"{name} already exists; delete it first, or choose another name")
        if bad and not gpus:
            raise LabError(f"{name} has no GPU, so it cannot have a bad one")
        since = time.time() - _AGE_WHEN_ADDED
        vm = Vm(
            name=name,
            cloud=cloud,
            id=self._new_id(name, cloud),
            region=region or (self.region if cloud == "ec2" else self.location),
            resource_group=group,
            subscription=subscription,
            tags=dict(tags or {}),
            private_address=self._world.next_private_address(),
            host=Host.with_cards(gpus, bad=bad),
            spot=spot,
            ephemeral=ephemeral,
            delete_on_eviction=delete_on_eviction,
            one_time=one_time,
            auto_scaling=auto_scaling,
            instance_store=instance_store,
            stop_protected=stop_protected,
            created_at=since,
            launched_at=since,
            changed_at=since,
        )
        self._world.add(vm, running=running, key=key)
        return vm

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
        """Lock the folder, and return a temporary subfolder. The lab deletes no other folder."""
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

    def _new_id(self, name: str, cloud: CloudName) -> str:
        namesakes = sum(vm.name == name for vm in self._world.machines)
        bits = random.Random(f"{self._seed}/{name}/{namesakes}").getrandbits(128)
        return str(uuid.UUID(int=bits, version=4)) if cloud == "azure" else f"i-0{bits >> 64:016x}"

    def _existing(self, name: str) -> Vm:
        vm = self.vms.get(name)
        if vm is None or vm.power is Power.DELETED:
            raise LabError(f"there is no machine named {name}")
        return vm

    def _running(self, name: str) -> Vm:
        vm = self._existing(name)
        if vm.power is not Power.RUNNING:
            raise LabError(f"{name} is {vm.power}; start it, or choose a machine that is running")
        return vm

    async def _change(self, vm: Vm, act: Callable[[Vm], object]) -> None:
        """Begin a change and wait until it has settled."""
        try:
            act(vm)
        except ApiError as error:
            raise LabError(f"the cloud refuses: {error.message}") from None
        await self._world.settle(vm)


def toml_table(heading: str | None, keys: Mapping[str, object]) -> str:
    """Keys whose value is None are left out."""
    lines = [f"{key} = {_toml(value)}\n" for key, value in keys.items() if value is not None]
    return "".join([f"\n{heading}\n" if heading else "", *lines])


def private_folder(folder: Path) -> Path:
    """Where a lab keeps its own files, apart from whatever else is in its folder."""
    return folder / ".fleetwatch-lab"


def _sdk_environment(azure_url: str, ec2_url: str) -> dict[str, str]:
    """Explicit credentials, so that neither SDK looks for real ones or for a metadata service."""
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return {
        "AZURE_AUTHORITY_HOST": azure_url,
        "AZURE_TENANT_ID": identity.TENANT,
        "AZURE_CLIENT_ID": identity.CLIENT_ID,
        "AZURE_CLIENT_SECRET": identity.CLIENT_SECRET,
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
        "AWS_ENDPOINT_URL_EC2": ec2_url,
        "AWS_ENDPOINT_URL_AUTO_SCALING": ec2_url,
        "AWS_ENDPOINT_URL_STS": ec2_url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": f"127.0.0.1,{unproxied}" if unproxied else "127.0.0.1",
    }


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items())
        return f"{{ {pairs} }}"
    return json.dumps(value, ensure_ascii=False, default=str)
