"""The controls for what happens only on EC2, and the accounts that may call it."""

import math
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from fleetwatch.lab.ec2.bodies import Fields, timestamp
from fleetwatch.lab.ec2.lifecycle import (
    ACCOUNT,
    SUBNET,
    Check,
    Event,
    Lifecycle,
    Template,
    shortage,
)
from fleetwatch.lab.model import ApiError, LabError, Power, Vm
from fleetwatch.lab.world import World

ACCESS_KEY = "lab"
SECRET_KEY = "not-a-secret"


class Ec2Controls(Lifecycle):
    """EC2's side of the lab, as `lab.ec2`."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.accounts = Accounts()
        self.denied: set[str] = set()  # rights that no caller has: "ec2:DescribeInstanceStatus"
        self.dead_regions: set[str] = set()  # calls to these regions hang
        self.gpus_by_type: dict[str, int] = {}  # more types for DescribeInstanceTypes to know
        self.has_spot_role = True  # the account has AWSServiceRoleForEC2Spot
        self.image = "fleetwatch-lab"  # the name of every instance's image
        self.ignores_dry_run: set[str] = set()  # calls that ignore DryRun, as an emulator might
        self.status_lag = 0.0  # how long failed checks outlive a stop and start
        self.terminated_listed_seconds = 3600.0

    @property
    def launched(self) -> list[Vm]:
        """The instances that RunInstances has launched, oldest first."""
        return self.launches.made

    def add_template(
        self,
        name: str,
        *,
        spot: bool = True,
        one_time: bool = True,
        gpus: int = 1,
        tags: Mapping[str, str] | None = None,
        subnet: str = SUBNET,
        with_interface: bool = False,
        in_capacity_block: bool = False,
        image_parameter: str = "",
    ) -> Template:
        spot = spot and not in_capacity_block
        template = Template(
            id=f"lt-{len(self.launches.templates) + 1:017x}",
            name=name,
            spot=spot,
            one_time=spot and one_time,
            gpus=gpus,
            tags=dict(tags or {}),
            subnet=subnet,
            with_interface=with_interface,
            in_capacity_block=in_capacity_block,
            image_parameter=image_parameter,
        )
        self.launches.templates.append(template)
        return template

    def sell_out(
        self,
        subnet: str | None = None,
        size: str | None = None,
        *,
        code: str = "InsufficientInstanceCapacity",
    ) -> None:
        """Refuse launches and starts in that subnet, of that type, or both, until `restock`."""
        self.launches.shortages[subnet, size] = shortage(code)

    def restock(self) -> None:
        self.launches.shortages.clear()

    def doom_launches(self, times: int = 1) -> None:
        """The next launches are accepted, and then terminated for lack of capacity."""
        self.launches.dying = times

    def fail_starts(
        self,
        name: str,
        code: str = "Client.InvalidKMSKey.InvalidState",
        text: str = "The KMS key provided is in an incorrect state",
    ) -> None:
        """Until `allow_starts`, each start is accepted, but ends in stopped with this reason."""
        self.records[self._named(name)].start_failure = code, text

    def allow_starts(self, name: str) -> None:
        self.records[self._named(name)].start_failure = None

    def launch_on_bad_cards(self, times: int = 1) -> None:
        self.launches.on_bad_cards = times

    def hide_launches(self, seconds: float) -> None:
        """Leave each new instance out of Describe calls for this long."""
        self.launches.read_lag = seconds

    def miss(self, name: str, reads: int = 1) -> None:
        """Leave the instance out of the next DescribeInstances calls, as a stale read would."""
        self.records[self._named(name)].missed_reads = reads

    def withhold_reason(self, name: str) -> None:
        """Omit the instance's state reason, so that only its spot request says why it is off."""
        self.records[self._named(name)].hides_reason = True

    def misreport_stops(
        self, name: str, *, reason: str | None = None, spot_status: str | None = None
    ) -> None:
        """After a requested stop, show this state reason, or this status of the spot request."""
        record = self.records[self._named(name)]
        record.stop_reason, record.stopped_status = reason, spot_status

    def impair(self, name: str, check: Check = "system", *, seconds_ago: float = 0) -> None:
        """Fail a status check until a stop and start. An API reboot also clears "instance"."""
        vm = self._running(name)
        self.records[vm].impaired_since[check] = max(time.time() - seconds_ago, vm.launched_at)
        self._world.tell(vm, f"fails its {check} status check")

    def mend(self, name: str) -> None:
        self.records[self._named(name)].impaired_since.clear()

    def schedule(
        self, name: str, code: str = "instance-retirement", *, in_seconds: float = 14 * 86400
    ) -> Event:
        """Announce an event. Set its `outcome` to complete or cancel it."""
        vm = self._running(name)
        events = self.records[vm].events
        event_id = f"instance-event-{len(events):x}{vm.id[-16:]}"
        events.append(Event(event_id, code, time.time() + in_seconds, vm.host))
        self._world.tell(vm, f"is scheduled for {code}")
        return events[-1]

    def give_notice(self, name: str) -> None:
        """Give the two-minute eviction notice. Only `Lab.evict` then evicts the instance."""
        vm = self._running(name)
        if not vm.spot:
            raise LabError(f"{name} is not a spot machine, so it cannot be evicted")
        self.records[vm].noticed_at = time.time()
        self._world.tell(vm, "is given notice of its eviction")

    def experiment_on(self, name: str) -> None:
        """Make the next eviction a Fault Injection Service drill, so EC2 does no restart."""
        self.records[self._running(name)].in_experiment = True

    def manage(self, name: str, service: str = "eks.amazonaws.com") -> None:
        self.records[self._named(name)].operator = service

    def run_windows(self, name: str) -> None:
        """Make EC2 report the instance as Windows. It reboots, and never offers SSH again."""
        vm = self._running(name)
        self.records[vm].is_windows = True
        vm.silent_boots = sys.maxsize
        self._world.reboot(vm)

    def put_in_capacity_block(self, name: str) -> None:
        """Add a slot to the lab's only Capacity Block, and put this instance in it."""
        vm = self._named(name)
        if vm.spot:
            raise LabError(f"{name} is a spot machine; add it with spot=False")
        self.records[vm].in_capacity_block = True
        self.launches.block_size += 1

    async def replace_root_volume(self, name: str) -> None:
        vm = self._running(name)
        self.records[vm].attached_at = time.time()
        self._world.reimage(vm)
        await self._world.settle(vm)

    def move_to_account(self, name: str, account: str) -> None:
        self.records[self._named(name)].account = account

    def add_role(self, account: str = ACCOUNT, partition: str = "aws") -> str:
        """Returns the ARN of a role that any caller may assume."""
        arn = f"arn:{partition}:iam::{account}:role/fleetwatch"
        self.accounts.roles[arn] = account
        return arn

    def _named(self, name: str) -> Vm:
        vm = self._world.by_name.get(name)
        if vm is None or vm.cloud != "ec2":
            raise LabError(f"there is no EC2 instance named {name}")
        return vm

    def _running(self, name: str) -> Vm:
        vm = self._named(name)
        if vm.power is not Power.RUNNING:
            raise LabError(f"{name} is {vm.power}; start it, or choose a machine that is running")
        return vm


@dataclass(frozen=True, slots=True)
class _Key:
    account: str
    session_token: str | None = None
    expires_at: float = math.inf


class Accounts:
    """Who may call: access keys, and the roles that STS lets them assume."""

    def __init__(self) -> None:
        self.roles: dict[str, str] = {}  # the account of each ARN
        self.session_seconds = 3600.0
        self._keys = {ACCESS_KEY: _Key(ACCOUNT)}

    def add_key(self, account: str) -> str:
        self._keys[f"lab-{account}"] = _Key(account)
        return f"lab-{account}"

    def account_of(self, access_key: str, session_token: str | None, service: str) -> str:
        key = self._keys.get(access_key)
        if key is None or key.session_token != session_token:
            message = "AWS was not able to validate the provided access credentials"
            if service == "ec2":
                raise ApiError(401, "AuthFailure", message)
            raise ApiError(403, "InvalidClientTokenId", message)
        if time.time() > key.expires_at:
            code = "RequestExpired" if service == "ec2" else "ExpiredToken"
            raise ApiError(400, code, "Request has expired.")
        return key.account

    def assume(self, role_arn: str) -> Fields:
        if role_arn not in self.roles:
            message = f"User is not authorized to perform: sts:AssumeRole on resource: {role_arn}"
            raise ApiError(403, "AccessDenied", message)
        access_key = f"lab-session-{len(self._keys)}"
        key = _Key(self.roles[role_arn], uuid.uuid4().hex, time.time() + self.session_seconds)
        self._keys[access_key] = key
        credentials = {
            "AccessKeyId": access_key,
            "SecretAccessKey": SECRET_KEY,
            "SessionToken": key.session_token,
            "Expiration": timestamp(key.expires_at),
        }
        return {"Credentials": credentials}
