"""A command's placeholders, such as `{rank}`, and the host file for each launcher."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum

from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import plain

HOSTFILE_VARIABLE = "FLEETWATCH_HOSTFILE"

_ADDRESS = re.compile(r"[\w:][\w.:-]*", re.ASCII)
_TYPED_HOST = re.compile(r"(?:[^@\s]+@)?(?:\[(.+)\](?::\d+)?|([^:]+):\d+|(.+))")
_PLAIN_WORD = re.compile(r"[\w./:][\w./:-]*", re.ASCII)  # means the same inside any quotes
_NAME = r"(?:head|rank|size|generation|hostfile)"
# Left to right, so that `${size}`, `{{size}}` and `\{size}` are used up before they can match.
_TOKEN = re.compile(
    rf"\\?\$\{{|\{{\{{{_NAME}\}}\}}|\\[^']|\{{(?P<name>{_NAME})\}}|(?P<quote>\\?'|\")", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Placeholders:
    """One machine's place among its peers, for a command's placeholders and variables.

    Raises ValueError if `head` is not an address. It comes from a cloud, so it is checked.
    """

    head: str
    rank: int
    size: int
    generation: int = 0
    # Its path on the guest. None: only the guest knows it, and exports HOSTFILE_VARIABLE itself.
    hostfile: str | None = None

    def __post_init__(self) -> None:
        if not _ADDRESS.fullmatch(self.head):
            raise ValueError(f'"{plain(self.head, 60)}" is not an address')

    @property
    def variables(self) -> dict[str, str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {_variable(name): str(value) for name, value in values.items() if value is not None}

    def expand(self, command: str) -> str:
        """Fill in the placeholders, for a shell that has `variables` in its environment.

        A value that would need quoting becomes a reference to its variable.
        """
        quote = ""

        def replace(token: re.Match[str]) -> str:
            nonlocal quote
            if mark := token["quote"]:
                quote = _after(mark, quote)
            if not (name := token["name"]):
                return token[0]
            value = getattr(self, name)
            if value is not None and _PLAIN_WORD.fullmatch(str(value)):
                return str(value)
            return f'{quote}"${{{_variable(name)}}}"{quote}'

        return _TOKEN.sub(replace, command)


def named_in(command: str) -> set[str]:
    return {token["name"] for token in _TOKEN.finditer(command) if token["name"]}


def private_address(machine: Machine) -> str | None:
    """The address that peers use, without any user or port written with a static host."""
    typed = _TYPED_HOST.fullmatch(machine.private_address or "")
    address = typed and (typed[1] or typed[2] or typed[3])
    return address if address and _ADDRESS.fullmatch(address) else None


def _variable(name: str) -> str:
    return f"FLEETWATCH_{name.upper()}"


def _after(mark: str, quote: str) -> str:
    """The quote that is open after this mark. Within single quotes, a backslash escapes nothing."""
    if quote:
        return "" if mark.endswith(quote) else quote
    return "" if mark.startswith("\\") else mark


class HostfileFormat(StrEnum):
    """The launcher that a host file is for."""

    PLAIN = "plain"
    OPENMPI = "openmpi"
    MPICH = "mpich"
    MSMPI = "msmpi"
    DEEPSPEED = "deepspeed"
    ANSIBLE = "ansible"


_SLOTS = {
    HostfileFormat.OPENMPI: " slots={}",
    HostfileFormat.MPICH: ":{}",
    HostfileFormat.MSMPI: " {}",
    HostfileFormat.DEEPSPEED: " slots={}",
}


@dataclass(frozen=True, slots=True)
class HostfileEntry:
    """One machine's line in a host file."""

    address: str
    slots: int | None = None  # None: the launcher's own default
    # fleetwatch's own SSH user and port. Only Ansible's inventory can hold them.
    user: str | None = None
    port: int | None = None


def host_of(record: MachineRecord, slots: int | None = None) -> HostfileEntry | None:
    """The machine's entry, or None if it has no private address. `slots` defaults to its GPUs."""
    address = private_address(record.machine)
    gpus = len(record.cards) or record.most_gpus
    return HostfileEntry(address, slots or gpus or None) if address else None


def render(
    hosts: Sequence[HostfileEntry],
    form: HostfileFormat = HostfileFormat.PLAIN,
    group: str = "fleet",
) -> str:
    """The host file, in the order given: the first host is the head. `group` is for Ansible."""
    lines = (
        _inventory(hosts, group)
        if form is HostfileFormat.ANSIBLE
        else (_line(host, form) for host in hosts)
    )
    return "".join(f"{line}\n" for line in lines)


def in_order(records: Iterable[MachineRecord]) -> list[MachineRecord]:
    """Sort by name in natural order (node2 before node10), and then by id."""
    return sorted(records, key=lambda record: (natural_key(record.machine.name), record.machine.id))


def natural_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _line(host: HostfileEntry, form: HostfileFormat) -> str:
    # DeepSpeed has no default
    slots = host.slots or (1 if form is HostfileFormat.DEEPSPEED else None)
    return host.address + (_SLOTS[form].format(slots) if slots and form in _SLOTS else "")


def _inventory(hosts: Sequence[HostfileEntry], group: str) -> list[str]:
    lines = ["[" + re.sub(r"\W|^(?=\d)", "_", group, flags=re.ASCII) + "]"]
    addresses = [host.address for host in hosts]
    for rank, host in enumerate(hosts):
        # Ansible merges lines of one name, and one address can stand for several machines.
        shared = addresses.count(host.address) > 1
        words = [f"host{rank} ansible_host={host.address}" if shared else host.address]
        words += [f"ansible_user={shlex.quote(host.user)}"] if host.user else []
        words += [f"ansible_port={host.port}"] if host.port else []
        lines.append(" ".join(words))
    return lines
