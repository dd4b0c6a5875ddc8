"""What a drill tests on EC2: power states, status checks, and how a stop of ours is described."""

import time
from collections.abc import Awaitable, Callable, Sequence

from fleetwatch.clouds.drill import PowerStates, RepeatedRead
from fleetwatch.clouds.ec2.client import RegionClient
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.listing import RegionReader
from fleetwatch.clouds.ec2.machines import DescribedInstance
from fleetwatch.clouds.ec2.stops import MARKED_FOR_STOP, by_spot_status, by_state_reason
from fleetwatch.clouds.protocol import ReadWarnings, silence_sdk
from fleetwatch.clouds.provider import DrillWatcher
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.drill import REPORT_IT, DrillCheck, DrillOutcome, failed, not_seen, passed
from fleetwatch.model.machine import Machine, Power, StopCause
from fleetwatch.util.text import plain

_BEYOND_A_DRILL = (
    "a drill cannot cause an eviction, a Fault Injection experiment, a repeated launch token, "
    "or an owner's answer to a termination"
)
_MISREAD = f"hold a machine before you stop it by hand, and {REPORT_IT}"
_NOT_YET_STOPPED = ("fulfilled", "")  # a request trails its instance


class Ec2DrillWatcher(DrillWatcher):
    """Reads the instance, its spot request and its status checks."""

    def __init__(self, fleet: Ec2Fleet, machine: Machine) -> None:
        silence_sdk("boto3", "botocore", "urllib3")
        self._machine = machine
        self._reader = RegionReader(RegionClient(machine.scope, fleet), ReadWarnings())
        self._read = RepeatedRead("EC2", self._read_instance)
        self._power = PowerStates()
        self._has_status = False
        self._reason = not_seen("stop reason", "no read showed the instance off")
        self._request = not_seen(
            "spot request",
            "no read showed it stopped" if machine.spot else "this is not a spot instance",
        )

    def reads(self) -> Sequence[Callable[[], Awaitable[None]]]:
        return [self._read]

    def checks(self) -> list[DrillCheck]:
        return [
            self._read.check_failure("power states", "no repair can go on") or self._power.check(),
            self._check_status(),
            self._reason,
            self._request,
            not_seen("log caller", "EC2 does not say who made a stop, and CloudTrail is not read"),
            not_seen("rare events", _BEYOND_A_DRILL),
        ]

    async def close(self) -> None:
        self._reader.region.close()

    def _check_status(self) -> DrillCheck:
        if self._has_status:
            return passed("status list", "it has this instance's status checks", self._read.took)
        message = "it has no status checks for this instance, so a failed host goes unseen"
        return failed("status list", message, "allow ec2:DescribeInstanceStatus")

    async def _read_instance(self) -> None:
        described = await self._reader.one(self._machine)
        if described is None:
            return
        power, word = described.outline.power, described.instance["State"]["Name"]
        is_known = power is not Power.UNKNOWN
        self._power.note(word, is_known=is_known, is_running=power is Power.RUNNING)
        self._has_status |= bool(described.status)
        if self._power.left_at and power in (Power.STOPPING, Power.STOPPED):
            late = time.monotonic() - self._power.left_at
            self._note_reason(described, late)
            self._note_request(described, late)

    def _note_reason(self, described: DescribedInstance, late: float) -> None:
        if self._reason.outcome is DrillOutcome.PASS:
            return  # a start that fails later has a reason of its own
        stop = by_state_reason(described.instance)
        code = plain(described.instance.get("StateReason", {}).get("Code", ""), 80)
        if stop and stop.actor is Actor.CALLER:
            self._reason = passed("stop reason", f"{code} is read as a requested stop", late)
        else:
            message = f"the stop has {code or 'no reason'}, so a person's may look like an eviction"
            self._reason = failed("stop reason", message, _MISREAD, late)

    def _note_request(self, described: DescribedInstance, late: float) -> None:
        code = plain(described.spot_status.get("Code", ""), 80)
        if not self._machine.spot or self._request.outcome is DrillOutcome.FAIL:
            return
        stop = by_spot_status(code, gone=False)
        if code in MARKED_FOR_STOP:  # the start may well follow before we read the next state
            self._request = passed("spot request", f"{code} is read as still stopping", late)
        elif stop and stop.cause is StopCause.REQUESTED:
            self._request = passed("spot request", f"{code} is read as a requested stop", late)
        elif code not in _NOT_YET_STOPPED:
            message = f"after the stop it reads {code}, which is not read as a requested stop"
            self._request = failed("spot request", message, _MISREAD, late)
