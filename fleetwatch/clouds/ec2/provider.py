"""EC2 as a provider."""

import os
from collections.abc import Iterator, Sequence

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import Cloud, silence_sdk
from fleetwatch.clouds.provider import (
    AskUser,
    CredentialSource,
    DiscoveredMachine,
    Discovery,
    DrillWatcher,
    FleetKeys,
    InitOption,
    MachineGroup,
    MachinesByAction,
    Place,
    Provider,
    Right,
    by_exact_names,
    first_set_variable,
    is_worker,
    name_stem,
    selectors_for,
    shared_tags,
    split_by,
    text_if_readable,
    trial_fleet,
)
from fleetwatch.model.machine import Machine

_CREDENTIAL_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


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
        return _find_credentials() is not None

    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        from fleetwatch.clouds.ec2.setup import default_region

        regions = keys.get("region")
        if not regions:
            anywhere = keys | {"region": "us-east-1", "role_arn": None, "all": True}
            default = default_region(trial_fleet(Ec2Fleet, anywhere)) or ask("AWS region")
            if not default:
                problem = "your AWS profile names no region; add --region"
                return [Place("EC2", keys, problem=problem)]
            regions = [default]
        return [Place(region, keys | {"region": region}) for region in dict.fromkeys(regions)]

    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        from fleetwatch.clouds.ec2.setup import discover

        fleet = trial_fleet(Ec2Fleet, keys | {"all": True, "ssh": {"address": "public"}})
        return await discover(fleet, await EC2.list_once(fleet))

    def groups(self, place: Place) -> Iterator[MachineGroup]:
        from fleetwatch.clouds.ec2.machines import GROUP_TAG

        scaled = [instance for instance in place.found if instance.group]
        for members in split_by(scaled, lambda instance: instance.group):
            yield MachineGroup(members[0].group, members, [{"tags": {GROUP_TAG: members[0].group}}])

        left = {instance.machine.id: instance for instance in place.found if not instance.group}
        for (key, value), members in shared_tags(place.found):
            if all(member.machine.id in left for member in members):
                yield MachineGroup(value or key, members, [{"tags": {key: value}}])
                for member in members:
                    del left[member.machine.id]

        singles: list[DiscoveredMachine] = []
        for members in split_by(left.values(), lambda found: name_stem(found.machine)):
            stem = name_stem(members[0].machine)
            if stem and len(members) > 1:
                yield MachineGroup(stem, members, selectors_for(members))
            else:
                singles += members
        for members in split_by(singles, lambda found: is_worker(found.machine)):
            first = members[0].machine
            kind = "workers" if is_worker(first) else "others"
            name = first.name if len(members) == 1 else kind
            yield MachineGroup(name, members, [by_exact_names(members)])


class Ec2Provider(Provider[Ec2Fleet]):
    """EC2 instances."""

    name = "ec2"
    title = "EC2"
    fleet_class = Ec2Fleet
    discovery = Ec2Discovery()
    variables = ("AWS_CA_BUNDLE",)
    variable_prefixes = ("AWS_",)
    replacement_keys = "a size and a launch_template"
    public_keys = frozenset(
        {"Code", "Name", "State", "Status", "Type", "StateTransitionReason", "AvailabilityZone"}
        | {"InstanceType", "InstanceLifecycle", "Platform", "RootDeviceType"}
    )

    def connect(self, fleet: Ec2Fleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.ec2.cloud import Ec2Cloud

        silence_sdk("boto3", "botocore", "urllib3")
        return Ec2Cloud(fleet)

    def credential_source(self, fleet: Ec2Fleet) -> CredentialSource | None:
        return _find_credentials(fleet.profile)

    async def rights(
        self, fleet: Ec2Fleet, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        from fleetwatch.clouds.ec2.setup import check_rights

        return await check_rights(fleet, machines, actions)

    def drill_watcher(self, fleet: Ec2Fleet, machine: Machine, *, evicts: bool) -> DrillWatcher:
        from fleetwatch.clouds.ec2.drill import Ec2DrillWatcher

        return Ec2DrillWatcher(fleet, machine)

    async def move_cost(self, fleet: Ec2Fleet, machines: Sequence[Machine]) -> str:
        from fleetwatch.clouds.ec2.setup import move_cost

        return await move_cost(fleet, machines)


def _find_credentials(profile: str | None = None) -> CredentialSource | None:
    """Where AWS's SDK will find credentials."""
    if not profile and (variable := first_set_variable(_CREDENTIAL_VARIABLES)):
        expires = "AWS_SESSION_TOKEN" in os.environ
        return CredentialSource("the AWS_* variables", variable, expires)
    named = profile or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
    name = named or "default"
    settings = _profile_keys(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config", name)
    keys = _profile_keys(
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name
    )
    if any(key.startswith(("sso_", "login_session")) for key in settings):
        return CredentialSource(f"your SSO session for the AWS profile {name}", expires=True)
    if named or (keys | settings) & {"aws_access_key_id", "credential_process", "role_arn"}:
        return CredentialSource(f"your AWS profile {name}")
    return None


def _profile_keys(file: str, profile: str) -> set[str]:
    """The keys that a profile sets. Syntax errors are ignored here, and left to the SDK."""
    keys, inside = set(), False
    for line in map(str.strip, text_if_readable(file).splitlines()):
        if line.startswith("["):
            inside = line[1:].partition("]")[0].removeprefix("profile ").strip(" \"'") == profile
        elif inside:
            keys.add(line.partition("=")[0].strip().lower())
    return keys


EC2 = Ec2Provider()
