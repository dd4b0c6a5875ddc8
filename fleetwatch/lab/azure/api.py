"""Resource Manager over HTTP."""

import asyncio

from aiohttp import web

from fleetwatch.lab.azure import authorization, bodies, identity
from fleetwatch.lab.azure.activity import Origin, new_id
from fleetwatch.lab.azure.bodies import Json
from fleetwatch.lab.azure.compute import Compute
from fleetwatch.lab.azure.lists import Lists, Request
from fleetwatch.lab.azure.operation import Operation
from fleetwatch.lab.azure.routes import AUTHORIZATION, READS, WRITES, Route, find_route
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.gateway import Call, Gateway
from fleetwatch.lab.paging import Cursor
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import World

_FORCE_SINCE = "2025-11-01"


class AzureApi:
    def __init__(self, world: World, compute: Compute, gateway: Gateway) -> None:
        self.rights = identity.Rights()
        self._world = world
        self._compute = compute
        self._gateway = gateway
        self._lists = Lists(world, compute, gateway)

    async def handle(self, http: web.Request) -> web.Response:
        if http.path == f"/{identity.TENANT}/oauth2/v2.0/token":
            return await self._sign_in(http)
        if (http.method, http.path) == ("GET", "/subscriptions"):
            return await self._subscriptions(http)
        flags = {key for key, value in http.query.items() if value.lower() == "true"}
        found = find_route(http.method, http.path, flags)
        if found is None:
            message = f"The lab does not serve {http.method} {http.path}."
            return bodies.render_error(ApiError(404, "InvalidResourceType", message))
        route, path = found
        operation = self._compute.operations.get(path.get("operation", ""))
        vm = operation.vm if operation else self._find(route, path)
        cursor = Cursor.parse(http.query.get("$skiptoken"))
        request = Request(http, route, path, cursor, vm, operation)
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

        render = bodies.render_error
        if route.name == "activity_log":
            render = bodies.render_log_error
            await asyncio.sleep(self._compute.log.page_seconds)
        return await self._gateway.serve(http, call, carry_out, render)

    async def _sign_in(self, http: web.Request) -> web.Response:
        form = await http.post()
        call = Call("azure", "token", permission="")  # it can be failed, but is not recorded
        return await self._gateway.serve(
            http, call, lambda: identity.issue_token(form), identity.render_sign_in_error
        )

    async def _subscriptions(self, http: web.Request) -> web.Response:
        call = Call("azure", "subscriptions", "Microsoft.Resources/subscriptions/read")
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            identity.authenticate(http)
            return authorization.subscriptions(self._world)

        return await self._gateway.serve(http, call, carry_out, bodies.render_error)

    def _find(self, route: Route, path: dict[str, str]) -> Vm | None:
        if "name" not in path:
            return None
        wanted = [path.get(key, "").lower() for key in ("subscription", "group", "set", "name")]
        for vm in reversed(self._world.machines_in("azure")):  # a name can be used again
            owner = vm.scale_set.name if vm.scale_set and vm.instance_id else ""
            name = vm.instance_id or vm.name + bodies.NAME_SUFFIXES[route.kind]
            if [
                each.lower() for each in (vm.subscription, vm.resource_group, owner, name)
            ] == wanted:
                return vm
        return None

    def _admit(self, request: Request, call: Call) -> None:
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
        if wait := self._gateway.throttle(call, [WRITES if call.mutating else READS]):
            raise ApiError(429, "SubscriptionRequestsThrottled", message, wait)
        limit = request.route.limit
        if limit and (
            wait := self._gateway.throttle(
                call, limit.buckets(request.vm.id if request.vm else None)
            )
        ):
            raise ApiError(429, "OperationNotAllowed", message, wait)

    def _answer(self, request: Request) -> web.Response:
        if request.route.name in AUTHORIZATION:
            return authorization.answer(request.route.name, request.path, self.rights)
        if request.route.method == "POST":
            vm, action = _existing(request), request.route.name
            authorization.refuse_if_locked(bodies.resource_id(vm), self.rights)
            force = _is_forced(request.http)
            origin = _origin(request.http, echoed=self._compute.echoes_ids)
            operation = self._compute.perform(
                vm, action, origin, force=force and not vm.instance_id
            )
            return _accepted(request, operation)
        if "operation" in request.path:
            return _poll(request)
        if "name" in request.path:
            return web.json_response(self._get(request))
        return self._lists.answer(request, self.rights)

    def _get(self, request: Request) -> Json:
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


def _existing(request: Request) -> Vm:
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


def _accepted(request: Request, operation: Operation) -> web.Response:
    url = request.http.url.with_path(
        f"/subscriptions/{operation.vm.subscription}/providers/Microsoft.Compute"
        f"/locations/{operation.vm.region}/operations/{operation.id}"
    ).with_query({"api-version": request.http.query["api-version"]})
    headers = {"Azure-AsyncOperation": str(url), "Location": str(url.update_query(monitor="true"))}
    return web.Response(status=202, headers=headers)


def _poll(request: Request) -> web.Response:
    operation = request.operation
    if operation is None:
        raise ApiError(404, "NotFound", "The operation was not found.")
    if request.route.name == "operation":
        return web.json_response(operation.body())
    if operation.error:
        raise ApiError(409, operation.error["code"], operation.error["message"])
    return web.Response() if operation.ended_at else _accepted(request, operation)
