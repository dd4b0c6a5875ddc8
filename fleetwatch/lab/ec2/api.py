"""EC2's query API over HTTP."""

import re
from collections.abc import Callable, Mapping

from aiohttp import web

from fleetwatch.lab.ec2 import bodies
from fleetwatch.lab.ec2.bodies import Fields
from fleetwatch.lab.ec2.instances import Instances
from fleetwatch.lab.ec2.query import Attributes, Form, numbered, parse_filters
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.gateway import Bucket, Call, Gateway
from fleetwatch.lab.paging import Cursor
from fleetwatch.lab.vm import Vm
from fleetwatch.lab.world import World

ACCESS_KEY = "lab"
SECRET_KEY = "not-a-secret"

_CREDENTIAL_SCOPE = re.compile(r"Credential=(?P<key>[^/]+)/\d+/(?P<region>[^/]+)/ec2/")

# Token buckets, as (size, refill per second).
_ACTION_LIMITS = {"StartInstances": (5, 2), "StopInstances": (50, 5), "RebootInstances": (50, 5)}
_NARROW_READ_LIMIT = (100, 20)
_WIDE_READ_LIMIT = (50, 10)

_INSTANCE_FILTERS: Mapping[str, Callable[[Vm], list[object]]] = {
    "instance-id": lambda vm: [vm.id],
    "instance-state-name": lambda vm: [bodies.state(vm)["name"]],
    "instance-state-code": lambda vm: [bodies.state(vm)["code"]],
    "instance-lifecycle": lambda vm: ["spot"] if vm.spot else [],
    "spot-instance-request-id": lambda vm: [bodies.spot_request_id(vm)] if vm.spot else [],
    "tag-key": lambda vm: list(bodies.tags(vm)),
}
_REQUEST_FILTERS = ("instance-id", "spot-instance-request-id", "state", "status-code", "type")


class Ec2Api:
    def __init__(self, world: World, instances: Instances, gateway: Gateway) -> None:
        self._world = world
        self._instances = instances
        self._gateway = gateway

    async def handle(self, http: web.Request) -> web.Response:
        form = {key: str(value) for key, value in (await http.post()).items()}
        action = form.get("Action", "")
        ids = numbered(form, "InstanceId")
        named = [vm.name for vm in self._world.machines_in("ec2") if vm.id in ids]
        cursor = Cursor.parse(form.get("NextToken"))
        call = Call(
            "ec2",
            action,
            f"ec2:{action}",
            machine=named[0] if len(named) == 1 else None,
            mutating=action in _ACTION_LIMITS and form.get("DryRun") != "true",
            page=cursor.page if cursor else 1,
        )
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            region = self._admit(http, call, form)
            machines = [vm for vm in self._world.machines_in("ec2") if vm.region == region]
            return bodies.render(action, self._answer(action, form, machines))

        return await self._gateway.serve(http, call, carry_out, bodies.render_error)

    def _admit(self, http: web.Request, call: Call, form: Form) -> str:
        """Return the region. One endpoint serves them all, so the signature has to tell."""
        scope = _CREDENTIAL_SCOPE.search(http.headers.get("Authorization", ""))
        if scope is None or scope["key"] != ACCESS_KEY:
            message = "AWS was not able to validate the provided access credentials"
            raise ApiError(401, "AuthFailure", message)
        narrow = form.keys() & {"Filter.1.Name", "InstanceId.1", "MaxResults"}
        limit = _ACTION_LIMITS.get(call.name, _NARROW_READ_LIMIT if narrow else _WIDE_READ_LIMIT)
        if self._gateway.throttle(call, [Bucket((scope["region"], call.name), *limit)]):
            raise ApiError(503, "RequestLimitExceeded", "Request limit exceeded.")
        if form.get("DryRun") == "true":
            message = "Request would have succeeded, but DryRun flag is set."
            raise ApiError(412, "DryRunOperation", message)
        return scope["region"]

    def _answer(self, action: str, form: Form, machines: list[Vm]) -> Fields:
        rules = self._instances
        match action:
            case "DescribeInstances":
                return self._describe_instances(form, machines)
            case "DescribeSpotInstanceRequests":
                return self._describe_requests(form, [vm for vm in machines if vm.spot])
            case "StartInstances":
                return {"instancesSet": _change(form, machines, rules.check_start, rules.start)}
            case "StopInstances":
                stop = rules.force_stop if form.get("Force") == "true" else rules.stop
                return {"instancesSet": _change(form, machines, rules.check_stop, stop)}
            case "RebootInstances":
                _change(form, machines, rules.check_reboot, rules.reboot)
                return {"return": "true"}
        raise ApiError(400, "InvalidAction", f"The lab does not serve the action '{action}'.")

    def _describe_instances(self, form: Form, machines: list[Vm]) -> Fields:
        admits = parse_filters(form, _INSTANCE_FILTERS)
        named = _named_instances(form, machines)
        chosen = [vm for vm in named or machines if admits(_instance_attributes(vm))]
        page, token = self._page(form, chosen, by_id=bool(named))
        return {"reservationSet": [bodies.reservation(vm) for vm in page], "nextToken": token}

    def _describe_requests(self, form: Form, machines: list[Vm]) -> Fields:
        admits = parse_filters(form, _REQUEST_FILTERS)
        by_id = {bodies.spot_request_id(vm): vm for vm in machines}
        ids = numbered(form, "SpotInstanceRequestId")
        if unknown := [each for each in ids if each not in by_id]:
            message = f"The spot instance request ID '{unknown[0]}' does not exist"
            raise ApiError(400, "InvalidSpotInstanceRequestID.NotFound", message)
        named = [by_id[each] for each in ids]
        chosen = [vm for vm in named or machines if admits(self._request_attributes(vm))]
        page, token = self._page(form, chosen, by_id=bool(named))
        requests = [bodies.spot_request(vm, self._instances.spot_status(vm)) for vm in page]
        return {"spotInstanceRequestSet": requests, "nextToken": token}

    def _request_attributes(self, vm: Vm) -> Attributes:
        status = self._instances.spot_status(vm)
        return {
            "instance-id": [vm.id],
            "spot-instance-request-id": [bodies.spot_request_id(vm)],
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


def _instance_attributes(vm: Vm) -> Attributes:
    tags = {f"tag:{key}": [value] for key, value in bodies.tags(vm).items()}
    return {**tags, **{name: read(vm) for name, read in _INSTANCE_FILTERS.items()}}


def _named_instances(form: Form, machines: list[Vm]) -> list[Vm]:
    by_id = {vm.id: vm for vm in machines}
    ids = numbered(form, "InstanceId")
    for each in ids:
        if not re.fullmatch(r"i-([0-9a-f]{8}|[0-9a-f]{17})", each):
            raise ApiError(400, "InvalidInstanceID.Malformed", f'Invalid id: "{each}"')
        if each not in by_id:
            message = f"The instance ID '{each}' does not exist"
            raise ApiError(400, "InvalidInstanceID.NotFound", message)
    return [by_id[each] for each in ids]


def _change(
    form: Form, machines: list[Vm], check: Callable[[Vm], None], act: Callable[[Vm], None]
) -> list[Fields]:
    """Change all of the named instances, or none."""
    named = _named_instances(form, machines)
    if not named:
        raise ApiError(400, "MissingParameter", "The request must contain the parameter InstanceId")
    for vm in named:
        check(vm)
    changes: list[Fields] = []
    for vm in named:
        before = bodies.state(vm)
        act(vm)
        changes.append(
            {"instanceId": vm.id, "currentState": bodies.state(vm), "previousState": before}
        )
    return changes
