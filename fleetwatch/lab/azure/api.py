"""Azure Resource Manager over HTTP: its routes and their limits, then how each is answered."""

import asyncio
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from aiohttp import web

from fleetwatch.lab.azure import bodies, identity
from fleetwatch.lab.azure.activity import Filter, Origin, new_id
from fleetwatch.lab.azure.bodies import (
    AUTOSCALE_SETTINGS,
    MEMBERS,
    NICS,
    PUBLIC_IPS,
    SCALE_SETS,
    VIRTUAL_MACHINES,
    Json,
    Snapshot,
)
from fleetwatch.lab.azure.compute import Compute, Operation
from fleetwatch.lab.azure.identity import Rights
from fleetwatch.lab.gateway import Bucket, Call, Cursor, Gateway
from fleetwatch.lab.model import ApiError, Cause, Power, ScaleSet, Vm
from fleetwatch.lab.world import World

# Resource Manager applies its own rate limits before those of each provider.
_READS = Bucket("azure reads", 250, 25)
_WRITES = Bucket("azure writes", 200, 10)

_AUTHORIZATION = ("permissions", "denyAssignments", "locks")

_GROUP = "/resourceGroups/(?P<group>[^/]+)"
_NAME = "(?P<name>[^/]+)"
_VM = f"{_GROUP}/providers/{VIRTUAL_MACHINES}/{_NAME}"
_SET = f"{_GROUP}/providers/{SCALE_SETS}/(?P<set>[^/]+)"
_MEMBER = f"{_SET}/virtualMachines/{_NAME}"
_MEMBER_NIC = f"{_MEMBER}/networkInterfaces/nic"
_OPERATION = "/providers/Microsoft.Compute/locations/[^/]+/operations/(?P<operation>[^/]+)"
_READ_OPERATIONS = "Microsoft.Compute/locations/operations/read"

T = TypeVar("T")

_ADDRESS_WRITERS = {bodies.NICS: bodies.nic, bodies.PUBLIC_IPS: bodies.public_ip}

_HIDDEN_BY = {"list": "not_in_list", "list_status": "not_in_status_list", "health": "not_in_health"}

_BOOT_DIAGNOSTICS = "retrieveBootDiagnosticsData"  # a POST that changes nothing
_SERIAL_LOG = re.compile(r"/bootdiagnostics/([\w-]+)\.serialconsole\.log")
_BLOB_PAGE = 512  # bytes; a page blob is padded with zeros to a whole number of these

_FORCE_SINCE = "2025-11-01"  # the first API version that can force a deallocation


@dataclass(frozen=True, slots=True)
class _Limit:
    """One of Compute's throttling policies. Each bucket is (size, refill per minute)."""

    policy: str
    per_subscription: tuple[int, int]
    per_machine: tuple[int, int] | None = None

    def buckets(self, machine: str | None) -> list[Bucket]:
        scopes = [(None, self.per_subscription)]
        shares = [(machine, self.per_machine)] if machine and self.per_machine else []
        return [
            Bucket((self.policy, scope), size, refill / 60)
            for scope, (size, refill) in (*scopes, *shares)
        ]


_LISTS = _Limit("HighCostGet", (900, 300))
_GETS = _Limit("LowCostGet", (24_000, 8_000), (36, 12))
_UPDATES = _Limit("UpdateVM", (1_500, 500), (12, 4))
_DEALLOCATIONS = _Limit("DeallocateVM", (1_500, 500), (12, 4))
_POLLS = _Limit("GetOperation", (15_000, 5_000), (45, 15))


@dataclass(frozen=True, slots=True)
class _Route:
    """A URL, with the permission that it needs and the limit that it counts against."""

    name: str
    method: str
    pattern: str
    permission: str
    kind: str = VIRTUAL_MACHINES
    limit: _Limit | None = None
    flag: str | None = None  # a query parameter that must be "true"


def _list_route(name: str, kind: str, limit: _Limit | None = None) -> _Route:
    return _Route(name, "GET", f"(?:{_GROUP})?/providers/{kind}", f"{kind}/read", kind, limit)


def _get_route(name: str, kind: str) -> _Route:
    return _Route(name, "GET", f"{_GROUP}/providers/{kind}/{_NAME}", f"{kind}/read", kind)


def _set_route(name: str, child: str, kind: str, limit: _Limit | None = None) -> _Route:
    return _Route(name, "GET", f"{_SET}/{child}", f"{SCALE_SETS}/{child}/read", kind, limit)


def _machine_routes(pattern: str, kind: str) -> tuple[_Route, ...]:
    """A VM and a member of a uniform scale set take the same calls, under different rights."""
    limits = {
        "start": _UPDATES,
        "restart": _UPDATES,
        "redeploy": _UPDATES,
        "deallocate": _DEALLOCATIONS,
        "simulateEviction": _DEALLOCATIONS,
        _BOOT_DIAGNOSTICS: _GETS,
    }
    return (
        _Route("get", "GET", pattern, f"{kind}/read", limit=_GETS),
        _Route(
            "instance_view",
            "GET",
            f"{pattern}/instanceView",
            f"{kind}/instanceView/read",
            limit=_GETS,
        ),
        *(
            _Route(name, "POST", f"{pattern}/{name}", f"{kind}/{name}/action", limit=limit)
            for name, limit in limits.items()
        ),
    )


_ROUTES = (
    _Route(
        "list_status",
        "GET",
        f"/providers/{VIRTUAL_MACHINES}",
        f"{VIRTUAL_MACHINES}/read",
        limit=_LISTS,
        flag="statusOnly",
    ),
    _list_route("list", VIRTUAL_MACHINES, _LISTS),
    _list_route("list_nics", NICS),
    _list_route("list_public_ips", PUBLIC_IPS),
    _list_route("list_sets", SCALE_SETS, _LISTS),
    _list_route("list_autoscale", AUTOSCALE_SETTINGS),
    _list_route("health", "Microsoft.ResourceHealth/availabilityStatuses"),
    *(_list_route(kind, f"Microsoft.Authorization/{kind}") for kind in _AUTHORIZATION),
    _set_route("list_members", "virtualMachines", VIRTUAL_MACHINES, _LISTS),
    _set_route("list_set_nics", "networkInterfaces", NICS),
    _set_route("list_set_public_ips", "publicIPAddresses", PUBLIC_IPS),
    _get_route("get_nic", NICS),
    _get_route("get_public_ip", PUBLIC_IPS),
    _Route("get_nic", "GET", _MEMBER_NIC, f"{MEMBERS}/networkInterfaces/read", NICS),
    _Route(
        "get_public_ip",
        "GET",
        f"{_MEMBER_NIC}/ipConfigurations/ipconfig1/publicIPAddresses/ip",
        f"{MEMBERS}/networkInterfaces/ipConfigurations/publicIPAddresses/read",
        PUBLIC_IPS,
    ),
    *_machine_routes(_VM, VIRTUAL_MACHINES),
    *_machine_routes(_MEMBER, MEMBERS),
    _Route("operation_result", "GET", _OPERATION, _READ_OPERATIONS, limit=_POLLS, flag="monitor"),
    _Route("operation", "GET", _OPERATION, _READ_OPERATIONS, limit=_POLLS),
    _Route(
        "activity_log",
        "GET",
        "/providers/Microsoft.Insights/eventtypes/management/values",
        "Microsoft.Insights/eventtypes/values/read",
    ),
)


@dataclass(frozen=True, slots=True)
class _Request:
    """An HTTP request, with its route and the machine or operation that it names."""

    http: web.Request
    route: _Route
    path: dict[str, str]
    cursor: Cursor | None
    vm: Vm | None
    operation: Operation | None

    def reaches(self, resource: Vm | ScaleSet, rights: Rights) -> bool:
        group = resource.resource_group
        return (
            self.path["subscription"].lower() == resource.subscription.lower()
            and self.path.get("group", group).lower() == group.lower()
            and rights.cover(group)
        )


class AzureApi:
    """Signs a client in, checks each request's rights and limits, and answers it."""

    def __init__(self, world: World, compute: Compute, gateway: Gateway) -> None:
        self.rights = identity.Rights()
        self._world = world
        self._compute = compute
        self._gateway = gateway
        self._lists = _Lists(world, compute, gateway)

    async def handle(self, http: web.Request) -> web.Response:
        if http.path.endswith("/oauth2/v2.0/token"):
            return await self._sign_in(http)
        if (http.method, http.path) == ("GET", "/subscriptions"):
            return await self._subscriptions(http)
        if blob := _SERIAL_LOG.fullmatch(http.path):
            return self._serial_log(http, blob[1])
        flags = {key for key, value in http.query.items() if value.lower() == "true"}
        found = _find_route(http.method, http.path, flags)
        if found is None:
            message = f"The lab does not serve {http.method} {http.path}."
            return bodies.render_error(ApiError(404, "InvalidResourceType", message))
        route, path = found
        operation = self._compute.operations.get(path.get("operation", ""))
        vm = operation.vm if operation else self._find(route, path)
        cursor = Cursor.parse(http.query.get("$skiptoken"))
        request = _Request(http, route, path, cursor, vm, operation)
        call = Call(
            "azure",
            route.name,
            route.permission,
            machine=vm.name if vm else path.get("name"),
            mutating=route.method == "POST" and route.name != _BOOT_DIAGNOSTICS,
            page=cursor.page if cursor else 1,
        )
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            self._admit(request, call)
            return self._answer(request)

        render = bodies.render_error
        if route.name == "activity_log":
            render = bodies.render_log_error
            await asyncio.sleep(self._compute.log.page_seconds)
        return await self._gateway.serve(http, call, carry_out, render)

    async def _sign_in(self, http: web.Request) -> web.Response:
        form, tenant = await http.post(), http.path.split("/")[1]
        # A fault can apply to it; it is not in `calls`.
        call = Call("azure", "token", permission="")
        return await self._gateway.serve(
            http, call, lambda: identity.issue_token(tenant, form), identity.render_sign_in_error
        )

    async def _subscriptions(self, http: web.Request) -> web.Response:
        call = Call("azure", "subscriptions", "Microsoft.Resources/subscriptions/read")
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            identity.authenticate(http)
            return identity.list_subscriptions(self._world)

        return await self._gateway.serve(http, call, carry_out, bodies.render_error)

    def _serial_log(self, http: web.Request, vm_id: str) -> web.Response:
        """Blob Storage: the link's signature admits a request, and a token beside it is refused."""
        vm = next((vm for vm in self._world.machines_in("azure") if vm.id == vm_id), None)
        if vm is None or "sig" not in http.query or "Authorization" in http.headers:
            return web.Response(status=403)
        log = vm.console.encode()
        log += bytes(-len(log) % _BLOB_PAGE)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", http.headers.get("Range", "")):
            return web.Response(status=206, body=log[int(wanted[1]) : int(wanted[2]) + 1])
        return web.Response(body=log)

    def _find(self, route: _Route, path: dict[str, str]) -> Vm | None:
        if "name" not in path:
            return None
        wanted = [path.get(key, "").lower() for key in ("subscription", "group", "set", "name")]
        for vm in reversed(self._world.machines_in("azure")):  # a name can be used again
            owner = vm.scale_set.name if vm.scale_set and vm.instance_id else ""
            name = vm.instance_id or vm.name + bodies.NAME_SUFFIXES[route.kind]
            parts = (vm.subscription, vm.resource_group, owner, name)
            if [part.lower() for part in parts] == wanted:
                return vm
        return None

    def _admit(self, request: _Request, call: Call) -> None:
        identity.authenticate(request.http)
        if "api-version" not in request.http.query:
            message = "The api-version query parameter is required for all requests."
            raise ApiError(400, "MissingApiVersionParameter", message)
        known = {identity.SUBSCRIPTION, *(vm.subscription.lower() for vm in self._world.machines)}
        if (subscription := request.path["subscription"]).lower() not in known:
            message = f"The subscription '{subscription}' could not be found."
            raise ApiError(404, "SubscriptionNotFound", message)
        if group := request.path.get("group"):
            self.rights.require(call.permission, group)
            if not self._compute.has_group(subscription, group):
                message = f"Resource group '{group}' could not be found."
                raise ApiError(404, "ResourceGroupNotFound", message)

        if request.route.name == "health" and not self._compute.health_registered:
            raise ApiError(409, "AuthError", "The subscription is not registered.")

        message = "Too many requests have been received for this subscription."
        if wait := self._gateway.throttle(call, [_WRITES if call.mutating else _READS]):
            raise ApiError(429, "SubscriptionRequestsThrottled", message, wait)
        if limit := request.route.limit:
            buckets = limit.buckets(request.vm.id if request.vm else None)
            if wait := self._gateway.throttle(call, buckets):
                raise ApiError(429, "OperationNotAllowed", message, wait)

    def _answer(self, request: _Request) -> web.Response:
        if request.route.name in _AUTHORIZATION:
            return identity.list_authorization(request.route.name, request.path, self.rights)
        if request.route.name == _BOOT_DIAGNOSTICS:
            vm = _existing(request)
            if vm in self._compute.without_boot_diagnostics:
                raise ApiError(409, "OperationNotAllowed", "Boot diagnostics is not enabled.")
            link = request.http.url.with_path(f"/bootdiagnostics/{vm.id}.serialconsole.log")
            return web.json_response({"serialConsoleLogBlobUri": f"{link}?sr=b&sp=r&sig=lab"})
        if request.route.method == "POST":
            vm, action = _existing(request), request.route.name
            identity.refuse_if_locked(bodies.resource_id(vm), self.rights)
            force = _is_forced(request.http)
            origin = _origin(request.http, echoed=self._compute.echoes_ids)
            if action == "simulateEviction":
                self._compute.simulate_eviction(vm, origin)
                return web.Response(status=204)
            operation = self._compute.perform(
                vm, action, origin, force=force and not vm.instance_id
            )
            return _accepted(request, operation)
        if "operation" in request.path:
            return _poll(request)
        if "name" in request.path:
            return web.json_response(self._get(request))
        return self._lists.answer(request, self.rights)

    def _get(self, request: _Request) -> Json:
        vm = _existing(request)
        snapshot = self._compute.snapshot(vm)
        match request.route.name:
            case "get_nic":
                return bodies.nic(vm)
            case "get_public_ip":
                return bodies.public_ip(vm)
            case "instance_view":
                return bodies.instance_view(snapshot)
        body = bodies.model(snapshot)
        if request.http.query.get("$expand") == "instanceView":
            body["properties"]["instanceView"] = bodies.instance_view(snapshot)
        return body


class _Lists:
    """Answers the list calls, and omits whatever Azure would omit."""

    def __init__(self, world: World, compute: Compute, gateway: Gateway) -> None:
        self._world = world
        self._compute = compute
        self._gateway = gateway

    def answer(self, request: _Request, rights: Rights) -> web.Response:
        if request.route.name == "activity_log":
            return self._activity_log(request, rights)
        rights.require(request.route.permission, request.path.get("group"))
        sets = [
            owner
            for owner in self._compute.sets.values()
            if request.reaches(owner, rights) and not owner.deleted
        ]
        if request.route.name == "list_sets":
            places = list(self._compute.sets.values())
            return self._page(request, sets, places.index, bodies.scale_set)
        if request.route.name == "list_autoscale":
            scaled = [owner for owner in sets if owner in self._compute.autoscaled]
            return self._page(request, scaled, sets.index, bodies.autoscale_setting)
        if "set" not in request.path:
            return self._machines(request, rights)
        for owner in sets:
            if owner.name.lower() == request.path["set"].lower():
                return self._members(request, owner)
        raise ApiError(404, "ParentResourceNotFound", "The parent resource was not found.")

    def _machines(self, request: _Request, rights: Rights) -> web.Response:
        name, group = request.route.name, request.path.get("group")
        if "$expand" in request.http.query:
            message = "$expand needs a $filter that names a virtual machine scale set."
            raise ApiError(400, "BadRequest", message)
        hidden_by = _HIDDEN_BY.get(name)
        machines = [
            vm
            for vm in self._world.machines_in("azure")
            if request.reaches(vm, rights) and hidden_by not in vm.quirks and not vm.instance_id
        ]
        if name == "health":
            alive = [vm for vm in machines if vm.power is not Power.DELETED]
            return self._page(request, alive, lambda vm: vm.position, self._compute.availability)
        if name == "list_status":
            return self._lagging(request, machines, bodies.status_only)
        return self._lagging(request, machines, partial(bodies.model, upper_group=group is None))

    def _members(self, request: _Request, owner: ScaleSet) -> web.Response:
        """List a scale set's members. Those of a flexible set also appear in the lists of VMs."""

        def member(snapshot: Snapshot) -> Json:
            body = bodies.model(snapshot)
            if request.http.query.get("$expand") == "instanceView":
                body["properties"]["instanceView"] = bodies.instance_view(snapshot, in_list=True)
            return body

        members = [vm for vm in self._world.machines if vm.scale_set is owner]
        return self._lagging(request, members, member)

    def _lagging(
        self, request: _Request, machines: Iterable[Vm], write_vm: Callable[[Snapshot], Json]
    ) -> web.Response:
        """A page of the machines, or of their NICs or public IPs, as they were a while ago."""
        write_address = _ADDRESS_WRITERS.get(request.route.kind)
        return self._page(
            request,
            self._compute.listed(machines, network=write_address is not None),
            lambda snapshot: snapshot.vm.position,
            lambda snapshot: write_address(snapshot.vm) if write_address else write_vm(snapshot),
        )

    def _activity_log(self, request: _Request, rights: Rights) -> web.Response:
        wanted = Filter.parse(request.http.query.get("$filter", ""))
        rights.require(request.route.permission, wanted.group)
        within = f"/subscriptions/{request.path['subscription']}/".lower()
        entries = [
            entry
            for entry in self._compute.published_log()
            if wanted.matches(entry)
            and rights.cover(entry.group)
            and entry.resource.lower().startswith(within)
        ]
        select = request.http.query.get("$select")
        return self._page(
            request, entries, lambda entry: -entry.number, lambda entry: entry.body(select)
        )

    def _page(
        self,
        request: _Request,
        items: Iterable[T],
        position: Callable[[T], int],
        write: Callable[[T], Json],
    ) -> web.Response:
        if request.cursor is None:
            raise ApiError(400, "InvalidParameter", "The $skiptoken is invalid.")
        page, token = request.cursor.take(items, position, self._gateway.page_size)
        body: Json = {"value": [write(item) for item in page]}
        if token:
            body["nextLink"] = str(request.http.url.update_query({"$skiptoken": token}))
        return web.json_response(body)


def _find_route(method: str, path: str, flags: set[str]) -> tuple[_Route, dict[str, str]] | None:
    """The route for a request, and the named parts of its path."""
    for route in _ROUTES:
        pattern = f"/subscriptions/(?P<subscription>[^/]+){route.pattern}/?"
        match = re.fullmatch(pattern, path, re.IGNORECASE)
        if match and method == route.method and (route.flag is None or route.flag in flags):
            return route, {key: value for key, value in match.groupdict().items() if value}
    return None


def _origin(http: web.Request, *, echoed: bool) -> Origin:
    sent = http.headers if echoed else {}
    return Origin(
        identity.PRINCIPAL,
        sent.get("x-ms-correlation-request-id") or new_id(),
        sent.get("x-ms-client-request-id") or new_id(),
    )


def _is_forced(http: web.Request) -> bool:
    asked = http.query.get("forceDeallocate", "").lower() == "true"
    return asked and http.query["api-version"] >= _FORCE_SINCE


def _existing(request: _Request) -> Vm:
    vm = request.vm
    if vm and vm.instance_id and vm.scale_set and vm.scale_set.deleted:
        raise ApiError(404, "ParentResourceNotFound", "The parent resource was not found.")
    if vm and vm.power is Power.DELETED and (vm.cause is Cause.EVICTION or vm.instance_id):
        raise ApiError(404, "NotFound", "The entity was not found in this Azure location.")
    if vm is None or vm.power is Power.DELETED or "get_404" in vm.quirks:
        message = (
            f"The Resource '{request.route.kind}/{request.path['name']}' under resource group "
            f"'{request.path['group']}' was not found."
        )
        raise ApiError(404, "ResourceNotFound", message)
    return vm


def _accepted(request: _Request, operation: Operation) -> web.Response:
    url = request.http.url.with_path(
        f"/subscriptions/{operation.vm.subscription}/providers/Microsoft.Compute"
        f"/locations/{operation.vm.region}/operations/{operation.id}"
    ).with_query({"api-version": request.http.query["api-version"]})
    headers = {"Azure-AsyncOperation": str(url), "Location": str(url.update_query(monitor="true"))}
    return web.Response(status=202, headers=headers)


def _poll(request: _Request) -> web.Response:
    operation = request.operation
    if operation is None:
        raise ApiError(404, "NotFound", "The operation was not found.")
    if request.route.name == "operation":
        return web.json_response(operation.body())
    if operation.error:
        raise ApiError(409, operation.error["code"], operation.error["message"])
    return web.Response() if operation.ended_at else _accepted(request, operation)
