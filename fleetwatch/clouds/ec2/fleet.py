"""The config of a fleet of EC2 instances: which it selects, and how it launches more."""

from collections.abc import Hashable
from fnmatch import fnmatchcase
from itertools import product
from typing import Annotated, Literal, Self

from pydantic import model_validator

from fleetwatch.config.settings import CloudFleet, Fleet, Lags
from fleetwatch.config.values import OneOrMore, Text, matching
from fleetwatch.model.cloud_calls import LaunchRequest
from fleetwatch.model.machine import Machine, Power

Region = Annotated[
    Text, matching(r"[a-z]+(-[a-z]+)+-\d+", 'is not a region; write one such as "us-east-1"')
]

RoleArn = Annotated[
    Text,
    matching(r"arn:[\w-]+:iam::\d{12}:role/\S+", "is not a role's ARN, which begins arn:aws:iam"),
]
Template = Annotated[
    Text,
    matching(
        r"[\w()./-]{3,128}(:\d+)?", 'is not a launch template; write "NAME" or "NAME:VERSION"'
    ),
]
Subnet = Annotated[Text, matching(r"subnet-\w+", 'is not a subnet id, which begins "subnet-"')]
InstanceType = Annotated[
    Text, matching(r"[a-z][\w-]*\.[\w-]+", 'is not an instance type; write one such as "g5.xlarge"')
]

_PARTITIONS = {"cn-": "aws-cn", "us-gov-": "aws-us-gov"}
_SIZES_BY_GPUS = {
    2: r"g5g\.(16xlarge|metal)|g7e?\.12xlarge",
    4: r"g4dn\.12xlarge|(g5|g6|g6e)\.(12|24)xlarge|g7e?\.24xlarge|p3\.8xlarge"
    r"|p6e-gb200\.36xlarge",
    8: r"(g4dn|g7)\.metal|(g5|g6|g6e|g7|g7e|p5|p5e|p5en|p6-b200|p6-b300|p7-rubin)\.48xlarge"
    r"|p3\.16xlarge|(p3dn|p4d|p4de)\.24xlarge",
}
_BARE_METAL_BOOT = 25 * 60  # AWS documents up to 20 minutes


class Ec2Fleet(CloudFleet):
    """A [[fleet]] with cloud = "ec2"."""

    sizes_by_gpus = _SIZES_BY_GPUS
    has_unique_names = False  # a name is only a tag
    lags = Lags(stale_reads=60, late_request=15 * 60)  # AWS refuses an older request

    cloud: Literal["ec2"]
    region: Annotated[tuple[Region, ...], OneOrMore]
    profile: Text | None = None
    role_arn: RoleArn | None = None
    launch_template: Template | None = None
    subnets: Annotated[tuple[Subnet, ...], OneOrMore] = ()
    instance_types: Annotated[tuple[InstanceType, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _can_launch(self) -> Self:
        if not self.launch_template:
            if self.subnets or self.instance_types:
                raise ValueError("lists subnets or instance_types, which need a launch_template")
        elif self.size is None:
            raise ValueError("has a launch_template but no size; say how many machines to keep")
        elif len(set(self.region)) > 1:
            raise ValueError(
                "has a launch_template, which serves one region; make one fleet per region"
            )
        elif self.replace:
            raise ValueError("has both a launch_template and a replace command; remove one")
        elif self.names and not self.tags:
            raise ValueError("has a launch_template, so it needs tags to find what it launches")
        elif any(key.startswith("aws:") for key in self.tags):
            raise ValueError("has a launch_template, but only AWS can give a launch an aws: tag")
        return self

    @model_validator(mode="after")
    def _role_is_in_the_partition(self) -> Self:
        """Credentials do not work across partitions: GovCloud, China and the rest of AWS."""
        partition = self.role_arn and self.role_arn.split(":")[1]
        for region in self.region if partition else ():
            for prefix, needed in _PARTITIONS.items():
                if region.startswith(prefix) != (partition == needed):
                    raise ValueError(
                        f"has a role in the partition {partition}, which cannot reach {region}; "
                        "use a role from that region's partition"
                    )
        return self

    @property
    def identity(self) -> Hashable:
        """Identifies the AWS account, as far as the config shows it."""
        if self.role_arn:
            _, partition, _, _, account, _ = self.role_arn.split(":", 5)
            return ("account", partition, account)
        return ("profile", self.profile)

    @property
    def launches(self) -> bool:
        return self.launch_template is not None

    def launch_choices(self, token: str, name: str | None) -> list[LaunchRequest]:
        if self.launch_template is None:
            return []
        tags = {"Name": name, **self.tags} if name is not None else dict(self.tags)
        return [
            LaunchRequest(token, self.region[0], self.launch_template, tags, subnet, size)
            for size, subnet in product(self.instance_types or (None,), self.subnets or (None,))
        ]

    def machine_from(self, launch: LaunchRequest) -> Machine:
        name = launch.tags.get("Name", "i-")  # an instance with no name is shown by its id
        return Machine("", name, self.cloud, "", Power.STARTING, launch.region, tags=launch.tags)

    def bare_metal_boot(self, size: str) -> float | None:
        return _BARE_METAL_BOOT if ".metal" in size else None

    def new_name(self, suffix: str) -> str:
        return self.names[0].replace("*", suffix) if self.names else super().new_name(suffix)

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.endpoint_url, self.ca_file, self.profile, self.role_arn)

    def may_overlap(self, other: Fleet) -> bool:
        """Two identities may still be one account. The store's claim on each id covers that."""
        same_account = isinstance(other, Ec2Fleet) and self.identity == other.identity
        return same_account and super().may_overlap(other)

    def selects(self, machine: Machine) -> bool:
        return (
            machine.scope in self.region
            and (not self.names or any(fnmatchcase(machine.name, glob) for glob in self.names))
            and all(machine.tags.get(key) == value for key, value in self.tags.items())
        )
