"""EC2 as a provider."""

from collections.abc import Iterator, Sequence

from fleetwatch.clouds import grouping
from fleetwatch.clouds.credentials import CredentialSource
from fleetwatch.clouds.discovery import (
    Ask,
    Discovery,
    Found,
    Group,
    InitOption,
    Keys,
    Place,
    trial_fleet,
)
from fleetwatch.clouds.ec2 import credentials
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.clouds.provider import Actions, Provider, Right
from fleetwatch.clouds.reporting import silence
from fleetwatch.model.machine import Machine
from fleetwatch.model.names import named


class Ec2Discovery(Discovery):
    """Looks in each region, and groups by Auto Scaling group, then by tag, then by name."""

    options = (
        InitOption(
            "--region",
            "region",
            "NAME",
            "EC2. Default: the profile's.",
            repeats=True,
            picks_place=True,
        ),
        InitOption("--profile", "profile", "NAME", "An AWS profile.", picks_place=True),
        InitOption("--role-arn", "role_arn", "ARN", "A role to assume."),
    )
    login_commands = ("aws configure", "aws sso login")
    first_keys = ("region",)

    def is_signed_in(self) -> bool:
        return credentials.source() is not None

    async def places(self, keys: Keys, ask: Ask) -> list[Place]:
        from fleetwatch.clouds.ec2.discovery import default_region

        regions = keys.get("region")
        if not regions:
            anywhere = keys | {"region": "us-east-1", "role_arn": None, "all": True}
            default = default_region(trial_fleet(Ec2Fleet, anywhere)) or ask("AWS region")
            if not default:
                problem = "your AWS profile names no region; add --region"
                return [Place("EC2", keys, problem=problem)]
            regions = [default]
        return [Place(region, keys | {"region": region}) for region in dict.fromkeys(regions)]

    async def find(self, keys: Keys) -> list[Found]:
        from fleetwatch.clouds.ec2.discovery import discover

        fleet = trial_fleet(Ec2Fleet, keys | {"all": True, "ssh": {"address": "public"}})
        return await discover(fleet, await EC2.list_once(fleet))

    def groups(self, place: Place) -> Iterator[Group]:
        from fleetwatch.clouds.ec2.abilities import GROUP_TAG

        scaled = [instance for instance in place.found if instance.group]
        for members in grouping.split_by(scaled, lambda instance: instance.group):
            yield Group(members[0].group, members, [{"tags": {GROUP_TAG: members[0].group}}])

        left = {instance.machine.id: instance for instance in place.found if not instance.group}
        for (key, value), members in grouping.shared_tags(place.found):
            if all(member.machine.id in left for member in members):
                yield Group(value or key, members, [{"tags": {key: value}}])
                for member in members:
                    del left[member.machine.id]

        singles: list[Found] = []
        for members in grouping.split_by(left.values(), lambda i: grouping.name_stem(i.machine)):
            stem = grouping.name_stem(members[0].machine)
            if stem and len(members) > 1:
                yield Group(stem, members, grouping.selectors_for(members))
            else:
                singles += members
        for members in grouping.split_by(singles, lambda i: grouping.is_worker(i.machine)):
            first = members[0].machine
            kind = "workers" if grouping.is_worker(first) else "others"
            name = first.name if len(members) == 1 else kind
            yield Group(name, members, [grouping.by_exact_names(members)])


class Ec2Provider(Provider[Ec2Fleet]):
    name = "ec2"
    title = "EC2"
    fleet_class = Ec2Fleet
    discovery = Ec2Discovery()
    variables = ("AWS_CA_BUNDLE",)
    replacement_keys = "a size and a launch_template"

    def connect(self, fleet: Ec2Fleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.ec2.cloud import Ec2Cloud

        silence("boto3", "botocore", "urllib3")
        return Ec2Cloud(fleet)

    def credential_source(self, fleet: Ec2Fleet) -> CredentialSource | None:
        return credentials.source(fleet.profile)

    async def rights(
        self, fleet: Ec2Fleet, machines: Sequence[Machine], actions: Actions
    ) -> list[Right]:
        from fleetwatch.clouds.ec2.rights import rights

        return await rights(fleet, machines, actions)

    async def move_cost(self, fleet: Ec2Fleet, machines: Sequence[Machine]) -> str:
        from fleetwatch.clouds.ec2.discovery import elastic_addresses, instance_stores

        try:
            sizes = await instance_stores(fleet, machines)
        except CloudError:
            disks = "any instance store"
        else:
            stores = ", ".join(f"{gb:,} GB on {size}" for size, gb in sorted(sizes.items()) if gb)
            disks = (
                f"the instance store ({stores})" if stores else "no instance store (none has one)"
            )
        try:
            kept = {None, *await elastic_addresses(fleet)}
        except CloudError:
            addresses = ", and changes a public address that is not an Elastic IP"
        else:
            changed = [machine for machine in machines if machine.public_address not in kept]
            addresses = f", and changes the public address of {named(changed)}" if changed else ""
        return f"wipes {disks}{addresses}. The machine may then wait long for capacity"


EC2 = Ec2Provider()
