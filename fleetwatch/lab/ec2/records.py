"""What EC2 keeps, beyond the machines themselves."""

from copy import copy
from dataclasses import dataclass, field
from typing import Literal

from fleetwatch.lab.model import Host, Vm

# PART ec2.records

ACCOUNT = "123456789012"
GROUP = "lab-group"
SUBNET = "subnet-a"

Check = Literal["system", "instance", "ebs", "application", "performance"]
StateReason = tuple[str, str]  # its code and its text

_TYPES = {0: "m6i.xlarge", 1: "g5.xlarge", 4: "g5.12xlarge"}
_LARGEST_TYPE = "g5.48xlarge"


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    id: str
    name: str
    spot: bool
    one_time: bool
    gpus: int
    tags: dict[str, str]
    subnet: str
    with_interface: bool  # the subnet is then the interface's, and cannot be given beside it
    in_capacity_block: bool = False


@dataclass(slots=True)
class Event:
    id: str
    code: str
    not_before: float
    host: Host  # leaving it completes the event
    outcome: Literal["", "Completed", "Canceled"] = ""


@dataclass(frozen=True, slots=True)
class Activity:
    """An Auto Scaling group's note of why it terminated a member."""

    vm: Vm
    at: float
    reason: str


@dataclass(frozen=True, slots=True)
class SpotStatus:
    state: str
    code: str


@dataclass(slots=True, kw_only=True)
class Record:
    """Of one instance."""

    size: str
    attached_at: float  # when it got its root volume
    account: str = ACCOUNT
    subnet: str = SUBNET
    token: str = ""
    named: bool = True  # it has a Name tag
    first_request: Vm | None = None  # the instance whose persistent request launched this one
    successor: Vm | None = None
    request_cancelled: bool = False
    operator: str = ""  # the service that manages it
    in_experiment: bool = False  # its next eviction is a drill by Fault Injection Service
    noticed_at: float | None = None  # of an eviction that is still to come
    impaired_since: dict[Check, float] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    unknown_until: float = 0
    missed_reads: int = 0
    vague: bool = False  # it gives no state reason
    is_windows: bool = False
    in_capacity_block: bool = False
    booted_at: float = 0  # when the guest of its latest start is up, whether or not sshd is
    start_failure: StateReason | None = None  # of each start, for as long as this is set
    failed_starts: dict[float, StateReason] = field(default_factory=dict)  # by launch time


class Records(dict[Vm, Record]):
    def __missing__(self, vm: Vm) -> Record:
        self[vm] = Record(size=usual_type(vm.gpus), attached_at=vm.launched_at)
        return self[vm]


def usual_type(gpus: int) -> str:
    return _TYPES.get(gpus, _LARGEST_TYPE)


# PART ec2.history
# The states that instances have been in, for listings that lag.


class History:
    def __init__(self) -> None:
        self._states: dict[Vm, list[Vm]] = {}

    def begin(self, vm: Vm) -> None:
        """It has just been launched, and has no earlier state."""
        self._states[vm] = [copy(vm)]

    def note(self, vm: Vm) -> None:
        """Call it at least once in each state. The state carries its own time."""
        states = self._states.setdefault(vm, [])
        if not states or states[-1].changed_at != vm.changed_at:
            states.append(copy(vm))

    def as_of(self, vm: Vm, at: float) -> Vm | None:
        """None if it had not been launched by then."""
        states = (vm, *reversed(self._states.get(vm, ())))
        return next((state for state in states if state.changed_at <= at), None)
