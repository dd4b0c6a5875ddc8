"""Scale sets: what each does to its members by itself, and the members of uniform ones."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta

from pydantic import TypeAdapter

from fleetwatch.clouds.azure import rates, refs
from fleetwatch.clouds.azure.arm import Arm, Json
from fleetwatch.clouds.azure.errors import is_deleted, is_out_of_reach
from fleetwatch.clouds.calls import limited
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices

_DURATION = TypeAdapter(timedelta)
_AUTOSCALE_SECONDS = 10
AUTOSCALE = "Microsoft.Insights/autoscaleSettings"


@dataclass(frozen=True, slots=True)
class ScaleSet:
    ref: str
    name: str
    uniform: bool
    tags: Mapping[str, str]
    profile: Json  # of its members, not all of which a uniform one repeats
    restores_for: float  # seconds for which it tries to start an evicted member
    repairs: bool


def _parse(model: Json) -> ScaleSet:
    properties = model["properties"]
    profile = properties.get("virtualMachineProfile") or {}
    restore = properties.get("spotRestorePolicy") or {}
    timeout = _DURATION.validate_python(restore.get("restoreTimeout") or "PT1H")
    return ScaleSet(
        ref=model["id"],
        name=model["name"],
        uniform=(properties.get("orchestrationMode") or "uniform").lower() == "uniform",
        tags=model.get("tags") or {},
        profile=profile,
        restores_for=timeout.total_seconds() if restore.get("enabled") else 0,
        repairs=bool((properties.get("automaticRepairsPolicy") or {}).get("enabled")),
    )


class ScaleSets:
    """To read them is optional, until they have shown us a set: then a refusal is a failure."""

    def __init__(self, arm: Arm, notices: Notices) -> None:
        self._arm = arm
        self._notices = notices
        self._latest: dict[str | None, dict[str, ScaleSet]] = {}  # by group, then by id
        self._with_members: set[str] = set()
        self._autoscaled_in: dict[str | None, set[str]] = {}  # by group

    async def list(self, group: str | None) -> dict[str, ScaleSet]:
        url = self._arm.url(self._arm.collection(refs.SCALE_SETS, group))
        found: dict[str, ScaleSet] = {}
        try:
            async for each in self._arm.items(url, rates.SET_LIST):
                found[each["id"].lower()] = _parse(each)
        except CloudError as problem:
            self._do_without(problem, were_seen=bool(found or self._latest.get(group)))
        if any(scale_set.restores_for for scale_set in found.values()):
            for ref in found.keys() & await self._autoscaled(group):
                found[ref] = replace(found[ref], restores_for=0)  # Azure turns that off there
        self._with_members -= self._latest.get(group, {}).keys() - found.keys()
        self._latest[group] = found
        return found

    async def of(self, set_ref: str) -> ScaleSet | None:
        """As the latest listing had it."""
        group = refs.group_of(set_ref)
        listed = self._latest.get(group, self._latest.get(None))
        return (await self.list(group) if listed is None else listed).get(set_ref)

    async def members(self, owner: ScaleSet) -> AsyncIterator[Json]:
        url = self._arm.url(f"{owner.ref}/virtualMachines", {"$expand": "instanceView"})
        some = False
        try:
            async for member in self._arm.items(url, rates.SET_LIST):
                some = True
                self._with_members.add(owner.ref.lower())
                yield member
        except CloudError as problem:
            if some or not is_deleted(problem):
                self._do_without(problem, were_seen=owner.ref.lower() in self._with_members)

    async def _autoscaled(self, group: str | None) -> set[str]:
        url = self._arm.url(self._arm.collection(AUTOSCALE, group))
        try:
            async with limited(_AUTOSCALE_SECONDS, "Azure"):
                self._autoscaled_in[group] = {
                    setting["properties"]["targetResourceUri"].lower()
                    async for setting in self._arm.items(url, rates.other_list(AUTOSCALE))
                    if setting["properties"].get("enabled")
                }
        except CloudError as problem:
            self._notices.warn(
                "A set that autoscales is expected to restore its members, though it never will, "
                f"without {AUTOSCALE}/read",
                problem.failure,
            )
        return self._autoscaled_in.get(group, set())

    def _do_without(self, problem: CloudError, *, were_seen: bool) -> None:
        if were_seen or not is_out_of_reach(problem):
            raise problem
        self._notices.warn(
            "Members of uniform scale sets are left out, and flexible ones count as plain VMs",
            problem.failure,
        )
