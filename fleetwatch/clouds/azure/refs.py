"""What a resource id says by itself. Azure spells one id in several cases."""

import re

VMS = "Microsoft.Compute/virtualMachines"
SCALE_SETS = "Microsoft.Compute/virtualMachineScaleSets"

_IN_UNIFORM_SET = re.compile(rf"(.*/providers/{SCALE_SETS}/[^/]+)/virtualMachines/", re.IGNORECASE)
_MACHINE = re.compile(
    rf".*/providers/({VMS}|{SCALE_SETS}/[^/]+/virtualMachines)/[^/]+", re.IGNORECASE
)


def group_of(ref: str) -> str:
    return ref.split("/")[4].lower()


def uniform_set_of(ref: str) -> str | None:
    """The set, in lower case, of a uniform member or of one of its NICs or addresses."""
    match = _IN_UNIFORM_SET.match(ref)
    return match[1].lower() if match else None


def is_machine(ref: str) -> bool:
    return bool(_MACHINE.fullmatch(ref))


def name_of(ref: str) -> str:
    parts = ref.split("/")
    return f"{parts[-3]}_{parts[-1]}" if uniform_set_of(ref) else parts[-1]


def member_of(set_ref: str, instance_id: str) -> str:
    """A uniform set numbers its members. A flexible one calls them by their VMs' names."""
    if instance_id.isdigit():
        return f"{set_ref}/virtualMachines/{instance_id}"
    return "/".join([*set_ref.split("/")[:5], "providers", VMS, instance_id])
