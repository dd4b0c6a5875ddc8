"""Follow each persistent spot request whose instance is gone, until nothing of it goes unwatched.

The requests are stored, because the cloud lists a terminated instance for only an hour.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine
from fleetwatch.model.spot_requests import SpotRequest
from fleetwatch.util.text import name_list

_Requests = Mapping[str, SpotRequest]  # by the request's id

_HINT = "tag it, or cancel its spot request and then terminate it"


def to_follow(stored: _Requests, listed: Iterable[Machine]) -> _Requests:
    found = {
        machine.spot_request: SpotRequest(machine.scope, machine.name)
        for machine in listed
        if machine.spot_request
    }
    return {**found, **stored}


def review(
    requests: _Requests,
    successors: Mapping[str, Machine | None],
    is_selected: Callable[[Machine], bool],
    fleet: str,
) -> tuple[_Requests, list[Event]]:
    """The requests still to follow, and the news. `successors` is from `SupportsSpotRequests`."""
    kept, events = {}, []
    for request_id, request in requests.items():
        successor = successors.get(request_id)
        untagged = successor.id if successor and not is_selected(successor) else None
        if untagged or (request_id in successors and successor is None):
            kept[request_id] = replace(request, untagged=untagged)
        if untagged == request.untagged:
            continue
        if request.untagged:
            fate = "is now in a fleet" if successor and not untagged else "is gone"
            evidence = {"successor": request.untagged, "spot_request": request_id}
            reason = f"{request.untagged} {fate}"
            events.append(Event("fleet.untagged_over", fleet, reason=reason, evidence=evidence))
        if untagged:
            evidence = {"successor": untagged, "spot_request": request_id}
            reason = f"{_origin(request_id, kept[request_id])}, and no fleet selects it; {_HINT}"
            events.append(Event("fleet.untagged", fleet, reason=reason, evidence=evidence))
    return kept, events


def untagged_problem(requests: _Requests) -> str | None:
    origins = [_origin(*entry) for entry in requests.items() if entry[1].untagged]
    if not origins:
        return None
    return f"{name_list(origins)}. Nothing watches an untagged successor; {_HINT}"


def _origin(request_id: str, request: SpotRequest) -> str:
    return (
        f"the spot request {request_id} launched {request.untagged} in {request.scope} "
        f"after {request.name}"
    )
