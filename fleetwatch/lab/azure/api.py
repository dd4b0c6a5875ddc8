"""Resource Manager over HTTP."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web

from fleetwatch.lab.azure import bodies, identity
from fleetwatch.lab.azure.activity import Filter
from fleetwatch.lab.azure.bodies import Json
from fleetwatch.lab.azure.compute import Compute, Operation
from fleetwatch.lab.azure.routes import READS, WRITES, Route, find_route
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.gateway import Call, Gateway
from fleetwatch.lab.paging import Cursor
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import World

T = TypeVar("T")

_FORCE_SINCE = "2025-11-01"


@dataclass(frozen=True, slots=True)
class _Request:
    http: web.Request
    route: Route
    path: dict[str, str]
    cursor: Cursor | None
    vm: Vm | None
    operation: Operation | None


class AzureApi:
    def __init__(self, world: World, compute: Compute, gateway: Gateway) -> None:
        self.rights = identity.Rights()
        self._world = world
        self._compute = compute
        self._gateway = gateway

    async def handle(self, http: web.Request) -> web.Response:
        if http.path == f"/{identity.TENANT}/oauth2/v2.0/token":
            return await self._sign_in(http)
        flags = {key for key, value in http.query.items() if value.lower() == "true"}
        found = find_route(http.method, http.path, flags)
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
            mutating=route.method == "POST",
            page=cursor.page if cursor else 1,
        )
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            self._admit(request, call)
            return self._answer(request)

        return await self._gateway.serve(http, call, carry_out, bodies.render_error)

    async def _sign_in(self, http: web.Request) -> web.Response:
        form = await http.post()
        call = Call("azure", "token", permission="")  # it can be failed, but is not recorded
        return await self._gateway.serve(
            http, call, lambda: identity.issue_token(form), identity.render_sign_in_error
        )

    def _find(self, route: Route, path: dict[str, str]) -> Vm | None:
        wanted = (path.get("group", "").lower(), path.get("name", "").lower())
        for vm in reversed(self._world.machines_in("azure")):  # a name can be used again
            name = vm.name + bodies.NAME_SUFFIXES[route.kind]
            if (vm.resource_group.lower(), name.lower()) == wanted:
                return vm
        return None

    def _admit(self, request: _Request, call: Call) -> None:
        identity.authenticate(request.http)
        if "api-version" not in request.http.query:
            message = "The api-version query parameter is required for all requests."
            raise ApiError(400, "MissingApiVersionParameter", message)
        if (subscription := request.path["subscription"]).lower() != identity.SUBSCRIPTION:
            message = f"The subscription '{subscription}' could not be found."
            raise ApiError(404, "SubscriptionNotFound", message)
        if group := request.path.get("group"):
            self.rights.require(call.permission, group)

        message = "Too many requests have been received for this subscription."
        if wait := self._gateway.throttle(call, [WRITES if call.mutating else READS]):
            raise ApiError(429, "SubscriptionRequestsThrottled", message, wait)
        limit = request.route.limit
        if limit and (wait := self._gateway.throttle(call, limit.buckets(call.machine))):
            raise ApiError(429, "OperationNotAllowed", message, wait)

    def _answer(self, request: _Request) -> web.Response:
        if request.route.method == "POST":
            vm, action = _existing(request), request.route.name
            force = _is_forced(request.http)
            operation = self._compute.perform(vm, action, identity.PRINCIPAL, force=force)
            return _accepted(request, operation)
        if "operation" in request.path:
            return _poll(request)
        if "name" in request.path:
            return web.json_response(self._get(request))
        if request.route.name == "activity_log":
            return self._activity_log(request)
        return self._list(request)

    def _get(self, request: _Request) -> Json:
        vm = _existing(request)
        busy = self._compute.busy(vm)
        match request.route.name:
            case "get_nic":
                return bodies.nic(vm)
            case "get_public_ip":
                return bodies.public_ip(vm)
            case "instance_view":
                return bodies.instance_view(vm, busy=busy)
        body = bodies.model(vm, busy=busy)
        if request.http.query.get("$expand") == "instanceView":
            body["properties"]["instanceView"] = bodies.instance_view(vm, busy=busy)
        return body

    def _list(self, request: _Request) -> web.Response:
        name, group = request.route.name, request.path.get("group")
        self.rights.require(request.route.permission, group)
        if "$expand" in request.http.query:
            message = "$expand needs a $filter that names a virtual machine scale set."
            raise ApiError(400, "BadRequest", message)
        machines = self._world.machines_in("azure")
        if group:
            machines = [vm for vm in machines if vm.resource_group.lower() == group.lower()]
            if not machines:
                message = f"Resource group '{group}' could not be found."
                raise ApiError(404, "ResourceGroupNotFound", message)
        hidden_by = {"list": "not_in_list", "list_status": "not_in_status_list"}.get(name)
        listed = [
            vm
            for vm in machines
            if vm.power is not Power.DELETED
            and self.rights.cover(vm.resource_group)
            and hidden_by not in vm.quirks
        ]
        busy = self._compute.busy
        writers: dict[str, Callable[[Vm], Json]] = {
            "list": lambda vm: bodies.model(vm, busy=busy(vm), upper_group=group is None),
            "list_status": lambda vm: bodies.status_only(vm, busy=busy(vm)),
            "list_nics": bodies.nic,
            "list_public_ips": bodies.public_ip,
        }
        return self._page(request, listed, lambda vm: vm.position, writers[name])

    def _activity_log(self, request: _Request) -> web.Response:
        wanted = Filter.parse(request.http.query.get("$filter", ""))
        self.rights.require(request.route.permission, wanted.group)
        entries = [
            entry
            for entry in self._compute.published_log()
            if wanted.admits(entry) and self.rights.cover(entry.vm.resource_group)
        ]
        select = request.http.query.get("$select")
        return self._page(request, entries, lambda e: -e.number, lambda e: e.body(select))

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


def _is_forced(http: web.Request) -> bool:
    asked = http.query.get("forceDeallocate", "").lower() == "true"
    return asked and http.query["api-version"] >= _FORCE_SINCE


def _existing(request: _Request) -> Vm:
    vm = request.vm
    if vm and vm.power is Power.DELETED and vm.cause is Cause.EVICTION:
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
        f"/subscriptions/{identity.SUBSCRIPTION}/providers/Microsoft.Compute"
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
