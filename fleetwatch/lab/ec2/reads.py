"""EC2's Describe calls."""

import re
import time

from fleetwatch.lab.ec2 import bodies
from fleetwatch.lab.ec2.bodies import Fields
from fleetwatch.lab.ec2.instances import Instances
from fleetwatch.lab.ec2.query import Attributes, Form, numbered, parse_filters
from fleetwatch.lab.ec2.records import Record
from fleetwatch.lab.ec2.statuses import instance_status
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.gateway import Gateway
from fleetwatch.lab.paging import Cursor
from fleetwatch.lab.vm import Power, Vm

_INSTANCE_FILTERS = (
    "client-token",
    "instance-id",
    "instance-state-name",
    "instance-state-code",
    "instance-lifecycle",
    "spot-instance-request-id",
    "tag-key",
)
_REQUEST_FILTERS = ("instance-id", "spot-instance-request-id", "state", "status-code", "type")
_MOST_STATUS_IDS = 100


class Reads:
    def __init__(self, instances: Instances, gateway: Gateway) -> None:
        self._instances = instances
        self._records = instances.records
        self._gateway = gateway

    def instances(self, form: Form, machines: list[Vm]) -> Fields:
        admits = parse_filters(form, _INSTANCE_FILTERS)
        known = [vm for vm in machines if self._is_known(vm) and not self._is_missed(vm, form)]
        named = named_instances(form, known)
        shown = {vm: vm for vm in named} or {
            vm: state for vm in known if (state := self._instances.as_listed(vm))
        }
        chosen = [vm for vm in shown if admits(_instance_attributes(shown[vm], self._records[vm]))]
        page, token = self._page(form, chosen, by_id=bool(named))
        reservations = [bodies.reservation(shown[vm], self._records[vm]) for vm in page]
        return {"reservationSet": reservations, "nextToken": token}

    def statuses(self, form: Form, machines: list[Vm]) -> Fields:
        parse_filters(form, ())
        known = list(filter(self._is_known, machines))
        named = named_instances(form, known)
        if len(named) > _MOST_STATUS_IDS:
            raise ApiError(400, "InvalidParameterValue", "At most 100 instance ids may be given")
        everything = form.get("IncludeAllInstances") == "true"
        chosen = [vm for vm in named or known if everything or vm.power is Power.RUNNING]
        page, token = self._page(form, chosen, by_id=bool(named))
        lag = self._instances.status_lag
        statuses = [instance_status(vm, self._records[vm], lag) for vm in page]
        return {"instanceStatusSet": statuses, "nextToken": token}

    def requests(self, form: Form, machines: list[Vm]) -> Fields:
        admits = parse_filters(form, _REQUEST_FILTERS)
        # A request that was fulfilled again tells of its latest instance.
        by_id = {bodies.spot_request_id(vm, self._records[vm]): vm for vm in machines if vm.spot}
        ids = numbered(form, "SpotInstanceRequestId")
        if unknown := [each for each in ids if each not in by_id]:
            message = f"The spot instance request ID '{unknown[0]}' does not exist"
            raise ApiError(400, "InvalidSpotInstanceRequestID.NotFound", message)
        named = [by_id[each] for each in ids]
        chosen = [vm for vm in named or by_id.values() if admits(self._request_attributes(vm))]
        page, token = self._page(form, chosen, by_id=bool(named))
        requests = [
            bodies.spot_request(vm, self._records[vm], self._instances.spot_status(vm))
            for vm in page
        ]
        return {"spotInstanceRequestSet": requests, "nextToken": token}

    def _is_known(self, vm: Vm) -> bool:
        now, listed_for = time.time(), self._instances.terminated_listed_seconds
        vanished = vm.power is Power.DELETED and now >= vm.changed_at + listed_for
        return now >= self._records[vm].unknown_until and not vanished

    def _is_missed(self, vm: Vm, form: Form) -> bool:
        record = self._records[vm]
        if not record.missed_reads or form.get("InstanceId.1", vm.id) != vm.id:
            return False
        record.missed_reads -= 1
        return True

    def _request_attributes(self, vm: Vm) -> Attributes:
        status = self._instances.spot_status(vm)
        return {
            "instance-id": [vm.id],
            "spot-instance-request-id": [bodies.spot_request_id(vm, self._records[vm])],
            "state": [status.state],
            "status-code": [status.code],
            "type": ["one-time" if vm.one_time else "persistent"],
        }

    def _page(self, form: Form, machines: list[Vm], *, by_id: bool) -> tuple[list[Vm], str | None]:
        if by_id and "MaxResults" in form:
            message = "A list of ids cannot be used with the parameter maxResults"
            raise ApiError(400, "InvalidParameterCombination", message)
        if by_id:
            return machines, None
        cursor, most = Cursor.parse(form.get("NextToken")), form.get("MaxResults", "1000")
        if cursor is None:
            raise ApiError(400, "InvalidPaginationToken", "The pagination token is invalid")
        if not most.isdecimal() or int(most) < 5:
            raise ApiError(400, "InvalidParameterValue", "maxResults must be at least 5")
        return cursor.take(
            machines, lambda vm: vm.position, min(int(most), self._gateway.page_size)
        )


def named_instances(form: Form, machines: list[Vm]) -> list[Vm]:
    by_id = {vm.id: vm for vm in machines}
    ids = numbered(form, "InstanceId")
    for each in ids:
        if not re.fullmatch(r"i-([0-9a-f]{8}|[0-9a-f]{17})", each):
            raise ApiError(400, "InvalidInstanceID.Malformed", f'Invalid id: "{each}"')
        if each not in by_id:
            message = f"The instance ID '{each}' does not exist"
            raise ApiError(400, "InvalidInstanceID.NotFound", message)
    return [by_id[each] for each in ids]


def _instance_attributes(vm: Vm, record: Record) -> Attributes:
    state, tags = bodies.state(vm), bodies.tags(vm, record)
    return {
        **{f"tag:{key}": [value] for key, value in tags.items()},
        "client-token": [record.token],
        "instance-id": [vm.id],
        "instance-state-name": [state["name"]],
        "instance-state-code": [state["code"]],
        "instance-lifecycle": ["spot"] if vm.spot else [],
        "spot-instance-request-id": [bodies.spot_request_id(vm, record)] if vm.spot else [],
        "tag-key": list(tags),
    }
