"""Resource Manager's URLs, with the permission that each needs and the buckets it draws on."""

import re
from dataclasses import dataclass

from fleetwatch.lab.azure.bodies import (
    AUTOSCALE_SETTINGS,
    MEMBERS,
    NICS,
    PUBLIC_IPS,
    SCALE_SETS,
    VIRTUAL_MACHINES,
)
from fleetwatch.lab.gateway import Bucket


@dataclass(frozen=True, slots=True)
class Limit:
    """One of Compute's policies. Each bucket is (size, refill per minute)."""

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


# Resource Manager's own limits stand in front of each provider's.
READS = Bucket("azure reads", 250, 25)
WRITES = Bucket("azure writes", 200, 10)

_LISTS = Limit("HighCostGet", (900, 300))
_GETS = Limit("LowCostGet", (24_000, 8_000), (36, 12))
_UPDATES = Limit("UpdateVM", (1_500, 500), (12, 4))
_DEALLOCATIONS = Limit("DeallocateVM", (1_500, 500), (12, 4))
_POLLS = Limit("GetOperation", (15_000, 5_000), (45, 15))


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    method: str
    pattern: str
    permission: str
    kind: str = VIRTUAL_MACHINES
    limit: Limit | None = None
    flag: str | None = None  # a query parameter that must be "true"


def _list(name: str, kind: str, limit: Limit | None = None) -> Route:
    return Route(name, "GET", f"(?:{_GROUP})?/providers/{kind}", f"{kind}/read", kind, limit)


def _get(name: str, kind: str) -> Route:
    return Route(name, "GET", f"{_GROUP}/providers/{kind}/{_NAME}", f"{kind}/read", kind)


def _on_machine(pattern: str, kind: str) -> tuple[Route, ...]:
    """A VM and a member of a uniform scale set take the same calls, under different rights."""
    limits = {
        "start": _UPDATES,
        "restart": _UPDATES,
        "redeploy": _UPDATES,
        "deallocate": _DEALLOCATIONS,
    }
    return (
        Route("get", "GET", pattern, f"{kind}/read", limit=_GETS),
        Route(
            "instance_view",
            "GET",
            f"{pattern}/instanceView",
            f"{kind}/instanceView/read",
            limit=_GETS,
        ),
        *(
            Route(name, "POST", f"{pattern}/{name}", f"{kind}/{name}/action", limit=limit)
            for name, limit in limits.items()
        ),
    )


def _in_set(name: str, child: str, kind: str, limit: Limit | None = None) -> Route:
    return Route(name, "GET", f"{_SET}/{child}", f"{SCALE_SETS}/{child}/read", kind, limit)


AUTHORIZATION = ("permissions", "denyAssignments", "locks")

_GROUP = "/resourceGroups/(?P<group>[^/]+)"
_NAME = "(?P<name>[^/]+)"
_VM = f"{_GROUP}/providers/{VIRTUAL_MACHINES}/{_NAME}"
_SET = f"{_GROUP}/providers/{SCALE_SETS}/(?P<set>[^/]+)"
_MEMBER = f"{_SET}/virtualMachines/{_NAME}"
_MEMBER_NIC = f"{_MEMBER}/networkInterfaces/nic"
_OPERATION = "/providers/Microsoft.Compute/locations/[^/]+/operations/(?P<operation>[^/]+)"
_READ_OPERATIONS = "Microsoft.Compute/locations/operations/read"

_ROUTES = (
    Route(
        "list_status",
        "GET",
        f"/providers/{VIRTUAL_MACHINES}",
        f"{VIRTUAL_MACHINES}/read",
        limit=_LISTS,
        flag="statusOnly",
    ),
    _list("list", VIRTUAL_MACHINES, _LISTS),
    _list("list_nics", NICS),
    _list("list_public_ips", PUBLIC_IPS),
    _list("list_sets", SCALE_SETS, _LISTS),
    _list("list_autoscale", AUTOSCALE_SETTINGS),
    _list("health", "Microsoft.ResourceHealth/availabilityStatuses"),
    *(_list(kind, f"Microsoft.Authorization/{kind}") for kind in AUTHORIZATION),
    _in_set("list_members", "virtualMachines", VIRTUAL_MACHINES, _LISTS),
    _in_set("list_set_nics", "networkInterfaces", NICS),
    _in_set("list_set_public_ips", "publicIPAddresses", PUBLIC_IPS),
    _get("get_nic", NICS),
    _get("get_public_ip", PUBLIC_IPS),
    Route("get_nic", "GET", _MEMBER_NIC, f"{MEMBERS}/networkInterfaces/read", NICS),
    Route(
        "get_public_ip",
        "GET",
        f"{_MEMBER_NIC}/ipConfigurations/ipconfig1/publicIPAddresses/ip",
        f"{MEMBERS}/networkInterfaces/ipConfigurations/publicIPAddresses/read",
        PUBLIC_IPS,
    ),
    *_on_machine(_VM, VIRTUAL_MACHINES),
    *_on_machine(_MEMBER, MEMBERS),
    Route("operation_result", "GET", _OPERATION, _READ_OPERATIONS, limit=_POLLS, flag="monitor"),
    Route("operation", "GET", _OPERATION, _READ_OPERATIONS, limit=_POLLS),
    Route(
        "activity_log",
        "GET",
        "/providers/Microsoft.Insights/eventtypes/management/values",
        "Microsoft.Insights/eventtypes/values/read",
    ),
)


def find_route(method: str, path: str, flags: set[str]) -> tuple[Route, dict[str, str]] | None:
    """The route for a request, and the named parts of its path."""
    for route in _ROUTES:
        pattern = f"/subscriptions/(?P<subscription>[^/]+){route.pattern}/?"
        match = re.fullmatch(pattern, path, re.IGNORECASE)
        if match and method == route.method and (route.flag is None or route.flag in flags):
            return route, {key: value for key, value in match.groupdict().items() if value}
    return None
