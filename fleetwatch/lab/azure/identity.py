"""The lab's one service principal: how it signs in, what it may do, and how it finds that out."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from aiohttp import web

from fleetwatch.lab.azure.bodies import Json
from fleetwatch.lab.model import ApiError
from fleetwatch.lab.world import World

SUBSCRIPTION = "1ab00000-0000-4000-8000-000000000001"
TENANT = "1ab00000-0000-4000-8000-000000000002"
CLIENT_ID = "1ab00000-0000-4000-8000-000000000003"
PRINCIPAL = "1ab00000-0000-4000-8000-000000000004"  # the caller that the Activity Log names
CLIENT_SECRET = "not-a-secret"

_TOKEN = ".".join(
    base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")
    for part in ({"alg": "none"}, {"appid": CLIENT_ID, "oid": PRINCIPAL, "tid": TENANT}, "lab")
)


def issue_token(tenant: str, form: Mapping[str, object]) -> web.Response:
    if tenant != TENANT:
        raise ApiError(400, "invalid_request", f"AADSTS90002: Tenant '{tenant}' not found.")
    if (form.get("client_id"), form.get("client_secret")) != (CLIENT_ID, CLIENT_SECRET):
        raise ApiError(401, "invalid_client", "AADSTS7000215: Invalid client secret provided.")
    return web.json_response({"access_token": _TOKEN, "expires_in": 3600, "token_type": "Bearer"})


def render_sign_in_error(error: ApiError) -> web.Response:
    body = {"error": error.code, "error_description": error.message}
    return web.json_response(body, status=error.status)


def authenticate(request: web.Request) -> None:
    if request.headers.get("Authorization") != f"Bearer {_TOKEN}":
        raise ApiError(401, "InvalidAuthenticationToken", "The access token is missing or invalid.")


@dataclass(frozen=True, slots=True)
class Rights:
    """The principal's roles and scope, and the deny assignments and locks that limit it."""

    only_group: str | None = None
    refuse_wide_lists: bool = False  # deny subscription-wide lists, instead of filtering them
    withheld: tuple[str, ...] = ()  # fragments of permissions' names
    roles: tuple[Mapping[str, Sequence[str]], ...] = ({"actions": ["*"]},)
    overruled: tuple[str, ...] = ()  # the actions blocked by a deny assignment for all principals
    locks: tuple[tuple[str, str, str], ...] = ()  # each one's name, scope and level

    @property
    def permissions(self) -> list[dict[str, Sequence[str]]]:
        withheld = [f"*{fragment}*" for fragment in self.withheld]
        return [
            {**role, "notActions": [*role.get("notActions", ()), *withheld]} for role in self.roles
        ]

    def grant(self, permission: str) -> bool:
        def among(patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(permission.lower(), pattern.lower()) for pattern in patterns)

        return not among(self.overruled) and any(
            among(role["actions"]) and not among(role["notActions"]) for role in self.permissions
        )

    def cover(self, group: str) -> bool:
        return self.only_group is None or group.lower() == self.only_group.lower()

    def require(self, permission: str, group: str | None) -> None:
        """Refuse a call on a resource group or, with None, on the whole subscription."""
        in_scope = self.cover(group) if group else not self.refuse_wide_lists
        if in_scope and self.grant(permission):
            return
        scope = f"/subscriptions/{SUBSCRIPTION}" + (f"/resourceGroups/{group}" if group else "")
        raise ApiError(
            403,
            "AuthorizationFailed",
            f"The client '{CLIENT_ID}' with object id '{PRINCIPAL}' does not have authorization "
            f"to perform action '{permission}' over scope '{scope}' or the scope is invalid.",
        )


def list_subscriptions(world: World) -> web.Response:
    known = dict.fromkeys([SUBSCRIPTION, *(vm.subscription for vm in world.machines_in("azure"))])
    return _listing(
        [
            {
                "id": f"/subscriptions/{subscription}",
                "subscriptionId": subscription,
                "tenantId": TENANT,
                "displayName": f"Lab {number}",
                "state": "Enabled",
            }
            for number, subscription in enumerate(known, start=1)
        ]
    )


def list_authorization(kind: str, path: dict[str, str], rights: Rights) -> web.Response:
    """List the caller's `permissions`, `denyAssignments` or `locks`."""
    group = path.get("group")
    rights.require(f"Microsoft.Authorization/{kind}/read", group)
    if kind == "permissions":
        return _listing(rights.permissions if group or not rights.only_group else [])
    if kind == "denyAssignments":
        everyone = {"id": "00000000-0000-0000-0000-000000000000", "type": "SystemDefined"}
        properties = {"permissions": [{"actions": rights.overruled}], "principals": [everyone]}
        return _listing([{"name": "lab", "properties": properties}] if rights.overruled else [])
    within = f"/subscriptions/{path['subscription']}" + (
        f"/resourceGroups/{group}" if group else ""
    )
    return _listing(
        [
            {
                "id": f"{scope}/providers/Microsoft.Authorization/locks/{name}",
                "name": name,
                "type": "Microsoft.Authorization/locks",
                "properties": {"level": level},
            }
            for name, scope, level in rights.locks
            if _is_under(scope, within)
        ]
    )


def refuse_if_locked(resource: str, rights: Rights) -> None:
    for _, scope, level in rights.locks:
        if level == "ReadOnly" and _is_under(resource, scope):
            message = f"The scope '{resource}' cannot perform write operation: '{scope}' is locked."
            raise ApiError(409, "ScopeLocked", message)


def _is_under(resource: str, scope: str) -> bool:
    return f"{resource}/".lower().startswith(f"{scope}/".lower())


def _listing(items: list[Json]) -> web.Response:
    return web.json_response({"value": items})
