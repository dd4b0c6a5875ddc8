"""The query APIs of EC2, Auto Scaling and STS over HTTP, all at one endpoint."""

import asyncio
import base64
import itertools
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from aiohttp import web

from fleetwatch.lab.ec2 import bodies
from fleetwatch.lab.ec2.bodies import Fields, timestamp
from fleetwatch.lab.ec2.controls import Ec2Controls
from fleetwatch.lab.ec2.lifecycle import GROUP, Activity, InstanceRecord, LaunchRequest, Lifecycle
from fleetwatch.lab.gateway import Bucket, Call, Cursor, Gateway
from fleetwatch.lab.model import ApiError, Power, Vm
from fleetwatch.lab.world import World

_Form = Mapping[str, str]
_Attributes = Mapping[str, Collection[object]]

_WILDCARDS = {"*": ".*", "?": "."}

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

_INSTANCE_STORES = {"g5.xlarge": 250, "g5.12xlarge": 3800, "g5.48xlarge": 7600}  # GB

_GPUS = {"g5.xlarge": 1, "g5.12xlarge": 4, "g5.48xlarge": 8}
_CONSOLE_BYTES = 64 * 1024  # EC2 keeps only the end

_CREDENTIAL_SCOPE = re.compile(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)/")

# Token buckets, as (size, refill per second).
_ACTION_LIMITS = {
    "StartInstances": (5, 2),
    "RunInstances": (5, 2),
    "StopInstances": (50, 5),
    "RebootInstances": (50, 5),
    "TerminateInstances": (100, 5),
    "SetInstanceHealth": (50, 5),  # not documented
}
_NARROW_READ_LIMIT = (100, 20)
_WIDE_READ_LIMIT = (50, 10)
_OUTAGE_CHECK_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Scope:
    """The key, region and service from a request's signature: one endpoint serves them all."""

    key: str = ""
    region: str = ""
    service: str = "ec2"


class Ec2Api:
    """Checks each request's key, rights and limits, and answers it."""

    def __init__(self, world: World, ec2: Ec2Controls, gateway: Gateway) -> None:
        self._world = world
        self._ec2 = ec2
        self._gateway = gateway
        self._reads = _Reads(ec2, gateway)

    async def handle(self, http: web.Request) -> web.Response:
        form = {key: str(value) for key, value in (await http.post()).items()}
        signed = _CREDENTIAL_SCOPE.search(http.headers.get("Authorization", ""))
        scope = _Scope(*signed.groups()) if signed else _Scope()
        action = form.get("Action", "")
        if action in self._ec2.ignores_dry_run:
            form.pop("DryRun", None)
        ids = [*_numbered(form, "InstanceId"), form.get("InstanceId")]
        named = [vm.name for vm in self._world.machines_in("ec2") if vm.id in ids]
        cursor = Cursor.parse(form.get("NextToken"))
        call = Call(
            "ec2",
            action,
            f"{scope.service}:{action}",
            machine=named[0] if len(named) == 1 else None,
            mutating=action in _ACTION_LIMITS and form.get("DryRun") != "true",
            page=cursor.page if cursor else 1,
        )
        self._gateway.calls.append(call)
        while scope.region in self._ec2.dead_regions and http.transport:
            await asyncio.sleep(_OUTAGE_CHECK_SECONDS)

        def carry_out() -> web.Response:
            account = self._admit(http, scope, call, form)
            if (scope.service, action) == ("sts", "AssumeRole"):
                role = self._ec2.accounts.assume(form.get("RoleArn", ""))
                return bodies.render_query(action, role)
            machines = [
                vm
                for vm in self._world.machines_in("ec2")
                if (vm.region, self._ec2.records[vm].account) == (scope.region, account)
            ]
            if scope.service == "autoscaling":
                return bodies.render_query(action, _answer_auto_scaling(form, machines, self._ec2))
            if action == "RunInstances":
                return bodies.render(action, self._run(form, account, scope.region))
            return bodies.render(action, self._answer(action, form, machines))

        render_error = bodies.render_error if scope.service == "ec2" else bodies.render_query_error
        return await self._gateway.serve(http, call, carry_out, render_error)

    def _admit(self, http: web.Request, scope: _Scope, call: Call, form: _Form) -> str:
        """Return the caller's account."""
        session = http.headers.get("X-Amz-Security-Token")
        account = self._ec2.accounts.account_of(scope.key, session, scope.service)
        narrow = form.keys() & {"Filter.1.Name", "InstanceId.1", "MaxResults"}
        limit = _ACTION_LIMITS.get(call.name, _NARROW_READ_LIMIT if narrow else _WIDE_READ_LIMIT)
        is_ec2 = scope.service == "ec2"
        if self._gateway.throttle(call, [Bucket((account, scope.region, call.name), *limit)]):
            status, code = (503, "RequestLimitExceeded") if is_ec2 else (400, "Throttling")
            raise ApiError(status, code, "Request limit exceeded.")
        if call.permission in self._ec2.denied:
            code = "UnauthorizedOperation" if is_ec2 else "AccessDenied"
            raise ApiError(403, code, "You are not authorized to perform this operation.")
        if form.get("DryRun") == "true":
            message = "Request would have succeeded, but DryRun flag is set."
            raise ApiError(412, "DryRunOperation", message)
        return account

    def _answer(self, action: str, form: _Form, machines: list[Vm]) -> Fields:
        rules = self._ec2
        match action:
            case "DescribeInstances":
                return self._reads.instances(form, machines)
            case "DescribeInstanceStatus":
                return self._reads.statuses(form, machines)
            case "DescribeSpotInstanceRequests":
                return self._reads.requests(form, machines)
            case "DescribeInstanceImageMetadata":
                return _describe_images(machines, rules.image)
            case "DescribeInstanceTypes":
                return _describe_types(form, _GPUS | rules.gpus_by_type)
            case "GetConsoleOutput":
                [vm] = _named_instances({"InstanceId.1": form.get("InstanceId", "")}, machines)
                output = base64.b64encode(vm.console.encode()[-_CONSOLE_BYTES:]).decode()
                return {"instanceId": vm.id, "timestamp": timestamp(time.time()), "output": output}
            case "DescribeAddresses":
                return _describe_addresses()
            case "DescribeLaunchTemplateVersions":
                names = form.get("LaunchTemplateId"), form.get("LaunchTemplateName")
                template = rules.launches.template(*names, form.get("LaunchTemplateVersion.1", "1"))
                return {"launchTemplateVersionSet": [bodies.template_version(template)]}
            case "StartInstances":
                return {"instancesSet": _change(form, machines, rules.check_start, rules.start)}
            case "StopInstances":
                stop = rules.force_stop if form.get("Force") == "true" else rules.stop
                return {"instancesSet": _change(form, machines, rules.check_stop, stop)}
            case "TerminateInstances":
                changes = _change(form, machines, rules.check_terminate, rules.terminate)
                return {"instancesSet": changes}
            case "RebootInstances":
                _change(form, machines, rules.check_reboot, rules.reboot)
                return {"return": "true"}
        raise ApiError(400, "InvalidAction", f"The lab does not serve the action '{action}'.")

    def _run(self, form: _Form, account: str, region: str) -> Fields:
        launches, token = self._ec2.launches, form.get("ClientToken", "")
        template = launches.template(
            form.get("LaunchTemplate.LaunchTemplateId"),
            form.get("LaunchTemplate.LaunchTemplateName"),
            form.get("LaunchTemplate.Version", "$Default"),
        )
        if (form.get("MinCount"), form.get("MaxCount")) != ("1", "1"):
            raise ApiError(400, "InvalidParameterValue", "The lab launches one instance a call")
        if len(token) > 64 or not token.isascii():
            raise ApiError(400, "InvalidParameterValue", "A token has up to 64 ASCII characters")
        interface_subnet = form.get("NetworkInterface.1.SubnetId")
        if "SubnetId" in form and (template.with_interface or interface_subnet):
            message = "Network interfaces and an instance-level subnet ID may not both be specified"
            raise ApiError(400, "InvalidParameterCombination", message)
        keys, values = (
            _numbered(form, "TagSpecification.1.Tag", end) for end in (".Key", ".Value")
        )
        if any(key.startswith("aws:") for key in keys):
            message = "Tag keys starting with 'aws:' are reserved for internal use"
            raise ApiError(400, "InvalidParameterValue", message)
        request = LaunchRequest(
            account=account,
            region=region,
            template=template,
            subnet=form.get("SubnetId") or interface_subnet or template.subnet,
            size=form.get("InstanceType"),
            tags=dict(zip(keys, values, strict=False)),
        )
        if template.image_parameter and "ssm:GetParameters" in self._ec2.denied:
            message = f"Not authorized to perform ssm:GetParameters on {template.image_parameter}"
            raise ApiError(400, "SsmAccessDenied", message)
        may_make_role = "iam:CreateServiceLinkedRole" not in self._ec2.denied
        if template.spot and not (self._ec2.has_spot_role or may_make_role):
            message = "The credentials may not create the service-linked role for Spot Instances."
            raise ApiError(403, "AuthFailure.ServiceLinkedRoleCreationNotPermitted", message)
        vm = launches.run(request, token)
        return bodies.reservation(vm, self._ec2.records[vm])


class _Reads:
    """Answers the Describe calls for instances, their statuses and their spot requests."""

    def __init__(self, ec2: Ec2Controls, gateway: Gateway) -> None:
        self._ec2 = ec2
        self._records = ec2.records
        self._gateway = gateway

    def instances(self, form: _Form, machines: list[Vm]) -> Fields:
        matches = _parse_filters(form, _INSTANCE_FILTERS)
        known = [vm for vm in machines if self._is_known(vm) and not self._is_missed(vm, form)]
        named = _named_instances(form, known)
        shown = {vm: vm for vm in named} or {
            vm: state for vm in known if (state := self._ec2.as_listed(vm))
        }
        chosen = [vm for vm in shown if matches(_instance_attributes(shown[vm], self._records[vm]))]
        page, token = self._page(form, chosen, by_id=bool(named))
        reservations = [bodies.reservation(shown[vm], self._records[vm]) for vm in page]
        return {"reservationSet": reservations, "nextToken": token}

    def statuses(self, form: _Form, machines: list[Vm]) -> Fields:
        _parse_filters(form, ())
        known = list(filter(self._is_known, machines))
        named = _named_instances(form, known)
        if len(named) > _MOST_STATUS_IDS:
            raise ApiError(400, "InvalidParameterValue", "At most 100 instance ids may be given")
        everything = form.get("IncludeAllInstances") == "true"
        chosen = [vm for vm in named or known if everything or vm.power is Power.RUNNING]
        page, token = self._page(form, chosen, by_id=bool(named))
        lag = self._ec2.status_lag
        statuses = [bodies.instance_status(vm, self._records[vm], lag) for vm in page]
        return {"instanceStatusSet": statuses, "nextToken": token}

    def requests(self, form: _Form, machines: list[Vm]) -> Fields:
        matches = _parse_filters(form, _REQUEST_FILTERS)
        # A request that was fulfilled more than once reports its latest instance.
        by_id = {bodies.spot_request_id(vm, self._records[vm]): vm for vm in machines if vm.spot}
        ids = _numbered(form, "SpotInstanceRequestId")
        if unknown := [request_id for request_id in ids if request_id not in by_id]:
            message = f"The spot instance request ID '{unknown[0]}' does not exist"
            raise ApiError(400, "InvalidSpotInstanceRequestID.NotFound", message)
        named = [by_id[request_id] for request_id in ids]
        chosen = [vm for vm in named or by_id.values() if matches(self._request_attributes(vm))]
        page, token = self._page(form, chosen, by_id=bool(named))
        requests = [
            bodies.spot_request(vm, self._records[vm], self._ec2.spot_status(vm)) for vm in page
        ]
        return {"spotInstanceRequestSet": requests, "nextToken": token}

    def _is_known(self, vm: Vm) -> bool:
        now, listed_for = time.time(), self._ec2.terminated_listed_seconds
        vanished = vm.power is Power.DELETED and now >= vm.changed_at + listed_for
        return now >= self._records[vm].unknown_until and not vanished

    def _is_missed(self, vm: Vm, form: _Form) -> bool:
        record = self._records[vm]
        if not record.missed_reads or form.get("InstanceId.1", vm.id) != vm.id:
            return False
        record.missed_reads -= 1
        return True

    def _request_attributes(self, vm: Vm) -> _Attributes:
        status = self._ec2.spot_status(vm)
        return {
            "instance-id": [vm.id],
            "spot-instance-request-id": [bodies.spot_request_id(vm, self._records[vm])],
            "state": [status.state],
            "status-code": [status.code],
            "type": ["one-time" if vm.one_time else "persistent"],
        }

    def _page(self, form: _Form, machines: list[Vm], *, by_id: bool) -> tuple[list[Vm], str | None]:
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


def _change(
    form: _Form, machines: list[Vm], check: Callable[[Vm], None], act: Callable[[Vm], None]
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


def _numbered(form: _Form, prefix: str, suffix: str = "") -> list[str]:
    """The values of `prefix.1`, `prefix.2` and so on."""
    keys = (f"{prefix}.{index}{suffix}" for index in itertools.count(1))
    return [form[key] for key in itertools.takewhile(form.__contains__, keys)]


def _parse_filters(form: _Form, known: Collection[str]) -> Callable[[_Attributes], bool]:
    """A test that every filter is met, each by any one of its values."""
    filters = []
    for index, name in enumerate(_numbered(form, "Filter", ".Name"), start=1):
        if name not in known and not name.startswith("tag:"):
            raise ApiError(400, "InvalidParameterValue", f"The filter '{name}' is invalid")
        values = _numbered(form, f"Filter.{index}.Value")
        if len(values) > 200:
            message = "The maximum number of filter values specified on a single call is 200"
            raise ApiError(400, "FilterLimitExceeded", message)
        filters.append((name, re.compile("|".join(map(_to_regex, values)), re.DOTALL)))

    def matches(attributes: _Attributes) -> bool:
        return all(
            any(pattern.fullmatch(str(value)) for value in attributes.get(name, ()))
            for name, pattern in filters
        )

    return matches


def _to_regex(value: str) -> str:
    """Only * and ? are special, and a backslash escapes them."""
    pieces = re.findall(r"\\.|.", value, re.DOTALL)
    return "".join(_WILDCARDS.get(piece) or re.escape(piece[-1]) for piece in pieces)


def _named_instances(form: _Form, machines: list[Vm]) -> list[Vm]:
    by_id = {vm.id: vm for vm in machines}
    ids = _numbered(form, "InstanceId")
    for instance_id in ids:
        if not re.fullmatch(r"i-([0-9a-f]{8}|[0-9a-f]{17})", instance_id):
            raise ApiError(400, "InvalidInstanceID.Malformed", f'Invalid id: "{instance_id}"')
        if instance_id not in by_id:
            message = f"The instance ID '{instance_id}' does not exist"
            raise ApiError(400, "InvalidInstanceID.NotFound", message)
    return [by_id[instance_id] for instance_id in ids]


def _instance_attributes(vm: Vm, record: InstanceRecord) -> _Attributes:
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


def _describe_images(machines: list[Vm], name: str) -> Fields:
    image = {"imageId": "ami-01ab01ab01ab01ab0", "name": name}
    described = [{"instanceId": vm.id, "imageMetadata": image} for vm in machines]
    return {"instanceImageMetadataSet": described}


def _describe_types(form: _Form, gpus: Mapping[str, int]) -> Fields:
    def described(name: str) -> Fields:
        size, count = _INSTANCE_STORES.get(name), gpus.get(name)
        cards = {"manufacturer": "NVIDIA", "count": count, "logicalGpuCount": count}
        return {
            "instanceType": name,
            "instanceStorageSupported": "true" if size else "false",
            "instanceStorageInfo": {"totalSizeInGB": size} if size else None,
            "gpuInfo": {"gpus": [cards]} if count else None,
        }

    return {"instanceTypeSet": [described(name) for name in _numbered(form, "InstanceType")]}


def _describe_addresses() -> Fields:
    """The lab has no Elastic IPs: its public addresses are all assigned automatically."""
    return {"addressesSet": []}


def _answer_auto_scaling(form: _Form, machines: list[Vm], rules: Lifecycle) -> Fields:
    """Every member in the lab belongs to the same group."""
    match action := form.get("Action"):
        case "SetInstanceHealth":
            wanted = form.get("InstanceId")
            members = [vm for vm in machines if vm.auto_scaling and not vm.doomed]
            vm = next((member for member in members if member.id == wanted), None)
            if vm is None:
                message = f"Instance Id not found - No managed instance found for ID {wanted}"
                raise ApiError(400, "ValidationError", message)
            if form.get("HealthStatus") == "Unhealthy":
                rules.mark_unhealthy(vm)
            return {}
        case "DescribeScalingActivities":
            newest_first = [entry for entry in reversed(rules.activities) if entry.vm in machines]
            most = int(form.get("MaxRecords", "100"))
            return {"Activities": [_activity(entry) for entry in newest_first[:most]]}
    raise ApiError(400, "InvalidAction", f"The lab does not serve the action '{action}'.")


def _activity(activity: Activity) -> Fields:
    at = timestamp(activity.at)
    return {
        "ActivityId": activity.vm.id[-16:],
        "AutoScalingGroupName": GROUP,
        "Description": f"Terminating EC2 instance: {activity.vm.id}",
        "Cause": f"At {at} an instance was taken out of service in response to {activity.reason}.",
        "StartTime": at,
        "StatusCode": "Successful",
    }
