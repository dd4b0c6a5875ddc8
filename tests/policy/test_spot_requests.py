"""Following a persistent spot request after its instance is gone."""

from fleetwatch.model.spot_requests import SpotRequest
from fleetwatch.policy import spot_requests
from tests.policy.builders import a_machine, cases

OPEN, KNOWN = SpotRequest("us-east-1", "a"), SpotRequest("us-east-1", "a", "i-2")
UNTAGGED, TAGGED = a_machine(id="i-2"), a_machine(id="i-2", tags={"role": "gpu"})
BEGUN, OVER = "fleet.untagged", "fleet.untagged_over"


@cases(
    "before, successors, after, names",
    {
        "it waits for capacity": (OPEN, {"sir": None}, OPEN, []),
        "it was cancelled in time": (OPEN, {}, None, []),
        "a successor appears": (OPEN, {"sir": UNTAGGED}, KNOWN, [BEGUN]),
        "it is logged once": (KNOWN, {"sir": UNTAGGED}, KNOWN, []),
        "a fleet selects it at once": (OPEN, {"sir": TAGGED}, None, []),
        "someone tags it": (KNOWN, {"sir": TAGGED}, None, [OVER]),
        "it is terminated, but not cancelled": (KNOWN, {"sir": None}, OPEN, [OVER]),
        "it is cancelled and terminated": (KNOWN, {}, None, [OVER]),
        "a second successor": (
            KNOWN,
            {"sir": a_machine(id="i-3")},
            SpotRequest("us-east-1", "a", "i-3"),
            [OVER, BEGUN],
        ),
    },
)
def test_a_request_is_followed(before, successors, after, names):
    kept, events = spot_requests.review(
        {"sir": before}, successors, lambda machine: bool(machine.tags), "train"
    )
    assert (kept.get("sir"), [event.event for event in events]) == (after, names)
