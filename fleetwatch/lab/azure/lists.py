"""Resource Manager's lists, and what each leaves out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from aiohttp import web

from fleetwatch.lab.azure import bodies
from fleetwatch.lab.azure.activity import Filter
from fleetwatch.lab.azure.bodies import Json
from fleetwatch.lab.azure.compute import Compute
from fleetwatch.lab.azure.identity import Rights
from fleetwatch.lab.azure.operation import Operation
from fleetwatch.lab.azure.routes import Route
from fleetwatch.lab.azure.snapshots import Snapshot
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.gateway import Gateway
from fleetwatch.lab.paging import Cursor
from fleetwatch.lab.vm import Power, ScaleSet, Vm
from fleetwatch.lab.world import World

T = TypeVar("T")

_ADDRESS_WRITERS = {bodies.NICS: bodies.nic, bodies.PUBLIC_IPS: bodies.public_ip}


@dataclass(frozen=True, slots=True)
class Request:
    http: web.Request
    route: Route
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


class Lists:
    def __init__(self, world: World, compute: Compute, gateway: Gateway) -> None:
        self._world = world
        self._compute = compute
        self._gateway = gateway

    def answer(self, request: Request, rights: Rights) -> web.Response:
        if request.route.name == "activity_log":
            return self._activity_log(request, rights)
        rights.require(request.route.permission, request.path.get("group"))
        sets = [
            each
            for each in self._compute.sets.values()
            if request.reaches(each, rights) and not each.deleted
        ]
        if request.route.name == "list_sets":
            places = list(self._compute.sets.values())
            return self._page(request, sets, places.index, bodies.scale_set)
        if request.route.name == "list_autoscale":
            scaled = [owner for owner in sets if owner in self._compute.autoscaled]
            return self._page(request, scaled, sets.index, bodies.autoscale_setting)
        if "set" not in request.path:
            return self._machines(request, rights)
        for each in sets:
            if each.name.lower() == request.path["set"].lower():
                return self._members(request, each)
        raise ApiError(404, "ParentResourceNotFound", "The parent resource was not found.")

    def _machines(self, request: Request, rights: Rights) -> web.Response:
        name, group = request.route.name, request.path.get("group")
        if "$expand" in request.http.query:
            message = "$expand needs a $filter that names a virtual machine scale set."
            raise ApiError(400, "BadRequest", message)
        hidden_by = {"list": "not_in_list", "list_status": "not_in_status_list"}.get(name)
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

    def _members(self, request: Request, owner: ScaleSet) -> web.Response:
        """A flexible set's members show here too, and in the lists of VMs."""

        def member(snapshot: Snapshot) -> Json:
            body = bodies.model(snapshot)
            if request.http.query.get("$expand") == "instanceView":
                body["properties"]["instanceView"] = bodies.instance_view(snapshot, in_list=True)
            return body

        members = [vm for vm in self._world.machines if vm.scale_set is owner]
        return self._lagging(request, members, member)

    def _lagging(
        self, request: Request, machines: Iterable[Vm], write_vm: Callable[[Snapshot], Json]
    ) -> web.Response:
        """A page of the machines, or of their NICs or public IPs, as they were a while ago."""
        write_address = _ADDRESS_WRITERS.get(request.route.kind)
        return self._page(
            request,
            self._compute.listed(machines, network=write_address is not None),
            lambda snapshot: snapshot.vm.position,
            lambda snapshot: write_address(snapshot.vm) if write_address else write_vm(snapshot),
        )

    def _activity_log(self, request: Request, rights: Rights) -> web.Response:
        wanted = Filter.parse(request.http.query.get("$filter", ""))
        rights.require(request.route.permission, wanted.group)
        within = f"/subscriptions/{request.path['subscription']}/".lower()
        entries = [
            entry
            for entry in self._compute.published_log()
            if wanted.admits(entry)
            and rights.cover(entry.group)
            and entry.resource.lower().startswith(within)
        ]
        select = request.http.query.get("$select")
        return self._page(request, entries, lambda e: -e.number, lambda e: e.body(select))

    def _page(
        self,
        request: Request,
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
