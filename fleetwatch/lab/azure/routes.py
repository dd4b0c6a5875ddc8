"""Resource Manager's URLs, with the permission that each needs and the buckets it draws on."""

import re
from dataclasses import dataclass

from fleetwatch.lab.azure.bodies import NICS, PUBLIC_IPS, VIRTUAL_MACHINES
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


def _get(name: str, kind: str, limit: Limit | None = None) -> Route:
    return Route(name, "GET", f"{_GROUP}/providers/{kind}/{_NAME}", f"{kind}/read", kind, limit)


def _action(name: str, limit: Limit) -> Route:
    return Route(name, "POST", f"{_VM}/{name}", f"{VIRTUAL_MACHINES}/{name}/action", limit=limit)


_GROUP = "/resourceGroups/(?P<group>[^/]+)"
_NAME = "(?P<name>[^/]+)"
_VM = f"{_GROUP}/providers/{VIRTUAL_MACHINES}/{_NAME}"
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
    _get("get", VIRTUAL_MACHINES, _GETS),
    _get("get_nic", NICS),
    _get("get_public_ip", PUBLIC_IPS),
    Route(
        "instance_view",
        "GET",
        f"{_VM}/instanceView",
        f"{VIRTUAL_MACHINES}/instanceView/read",
        limit=_GETS,
    ),
    _action("start", _UPDATES),
    _action("restart", _UPDATES),
    _action("redeploy", _UPDATES),
    _action("deallocate", _DEALLOCATIONS),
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
