"""Detect that the guest which answered is not the machine that we meant to connect to.

Clones share a host key, and a cloud can give one clone an address that it still lists for another.
"""

import re

from fleetwatch.guest.probe import assign
from fleetwatch.model.machine import Machine
from fleetwatch.util.text import plain

_EC2_ID = re.compile(r"i-[0-9a-f]{8,17}")
# The firmware may give the first three groups of a vmId with their bytes swapped.
_AZURE_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){2}(-[0-9a-f]{4}-[0-9a-f]{12})")

# On EC2, Nitro's firmware shows the instance id to any user. Otherwise cloud-init's copy under /run
# is used. That copy is written at each boot, but with `manual-clean` it comes from a cache, which
# may hold the image's id. On Azure the copy is the firmware's UUID, so the id that cloud-init got
# from the metadata service takes precedence.
_FUNCTION = r"""
is_another() {
    read -r shown <"$root/sys/class/dmi/id/board_asset_tag"
    case $shown in i-????????*) [ "$shown" != "$lower" ]; return ;; esac
    [ ! -e "$root/var/lib/cloud/instance/manual-clean" ] || return 1
    shown= platform=$cloud
    read -r platform <"$root/run/cloud-init/cloud-id"
    read -r shown <"$root/run/cloud-init/.instance-id"
    case $platform:$shown in
    *"$lower" | *"$upper") false ;;
    aws*:i-????????* | azure*:????????-????-????-????-????????????)
        ! grep -qiF -e "$lower" "$root/run/cloud-init/instance-data.json" ;;
    *) false ;;
    esac
} 2>/dev/null
"""
NO_ID = "is_another() { false; }\n"


def shell_function(machine: Machine) -> str:
    """Shell code that defines `is_another`, which needs `$root` and puts the id in `$shown`."""
    if machine.cloud == "ec2" and _EC2_ID.fullmatch(machine.id):
        cloud, ending = "aws", machine.id
    elif machine.cloud == "azure" and (found := _AZURE_ID.fullmatch(machine.id.lower())):
        cloud, ending = "azure", found[1]
    else:
        return NO_ID
    return assign(cloud=cloud, lower=ending, upper=ending.upper(), shown="") + _FUNCTION


def lookup_script(machine: Machine) -> str:
    """Shell code that sets `$another` to the guest's id if it is the wrong machine, else to ''."""
    root = "root=${FLEETWATCH_SYSROOT:-}"
    return f'another=$({root}; {shell_function(machine)}is_another && echo "$shown")\n'


def wrong_machine_message(shown: str) -> str:
    return f"another machine, {plain(shown, 60)}, answers at its address"
