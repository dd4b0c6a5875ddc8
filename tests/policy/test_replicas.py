"""docs/replicas.md: "Which replica runs a fleet" and "A replica inside its own fleet"."""

from fleetwatch.model.machine import Power
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.replicas import HostIdentity, Membership, Replica, ReplicaOffer
from fleetwatch.policy import replicas
from tests.policy.builders import HOUR, NOW, a_machine, a_record, an_order
from tests.policy.tables import table

FLEETS = ("f1", "f2", "f3")
ALL_OURS = dict.fromkeys(FLEETS, "me")
ADDRESS = "192.0.2.7"
HOST = HostIdentity("our boot", (ADDRESS,), NOW - HOUR)


def replica(name="other", fleets=FLEETS, **flags):
    return Replica(
        name, ReplicaOffer(name, frozenset(fleets), HostIdentity(f"boot of {name}")), **flags
    )


def beside(other, holders):
    return Membership("me", (replica("me"), other), holders)


def others_machine(*findings, **fields):
    return a_record(*findings, boot_id="boot of other", **fields)


@table(
    "other, holders, ours",
    {
        "a fleet stays where it is": (replica(), ALL_OURS, {"f1", "f2", "f3"}),
        "none is taken from its holder": (replica(), dict.fromkeys(FLEETS, "other"), set()),
        "a free one goes to the least loaded": (replica(), {"f1": "other", "f2": "other"}, {"f3"}),
        "and not to the most": (replica(), {"f1": "me", "f2": "me"}, {"f1", "f2"}),
        "only to one whose config names it": (replica(fleets=["f1"]), {}, {"f2", "f3"}),
        "not to one that has gone quiet": (replica(is_prompt=False), {}, {"f1", "f2", "f3"}),
    },
)
def test_which_fleets_we_should_hold(other, holders, ours):
    assert replicas.fleets_to_hold(beside(other, holders)) == ours


@table(
    "other, holders, records, taker",
    {
        "to one with two fewer": (replica(), ALL_OURS, [], "other"),
        "not for a gap of one": (replica(), ALL_OURS | {"f3": "other"}, [], None),
        "not to a newcomer": (replica(is_settled=False), ALL_OURS, [], None),
        "not to one whose config lacks it": (replica(fleets=["f2"]), ALL_OURS, [], None),
        "not to one that runs inside it": (replica(), ALL_OURS, [others_machine()], None),
    },
)
def test_when_a_fleet_is_handed_over_to_even_the_load(other, holders, records, taker):
    found = replicas.less_loaded_replica(beside(other, holders), "f1", records)
    assert (found and found.id) == taker


@table(
    "other, records, taker",
    {
        "one outside the fleet": (replica(), [], "other"),
        "one on a healthy machine": (replica(), [others_machine()], "other"),
        "not one whose machine has a fault": (replica(), [others_machine("xid.79")], None),
        "or an order": (replica(), [others_machine(order=an_order(OrderKind.DOWN))], None),
        "never ourselves": (replica(fleets=[]), [], None),
    },
)
def test_who_takes_the_fleet_to_repair_our_machine(other, records, taker):
    found = replicas.replica_to_take_over(beside(other, ALL_OURS), "f1", records)
    assert (found and found.id) == taker


AT_OUR_ADDRESS = a_machine(private_address=ADDRESS)


@table(
    "record, ours",
    {
        "by its boot id": (a_record(boot_id="our boot"), True),
        "not if it is off": (
            a_record(machine=a_machine(power=Power.STOPPED), boot_id="our boot"),
            False,
        ),
        "not another boot at the same address": (a_record(machine=AT_OUR_ADDRESS), False),
        "by its address if SSH fails": (a_record("ssh.unreachable", machine=AT_OUR_ADDRESS), True),
        "not if it booted after we did": (
            a_record("ssh.unreachable", machine=AT_OUR_ADDRESS, booted_at=NOW),
            False,
        ),
        "not at another address": (
            a_record(machine=a_machine(private_address="192.0.2.8"), boot_id=None),
            False,
        ),
    },
)
def test_whether_we_run_on_a_machine(record, ours):
    assert replicas.runs_on(HOST, record) is ours


@table(
    "address, boot_id, may_be",
    {
        "on loopback with our boot id": ("127.0.0.9", "our boot", True),
        "not on a real address": (ADDRESS, "our boot", False),
        "not with a boot of its own": ("127.0.0.9", "another boot", False),
    },
)
def test_whether_a_machine_may_be_an_emulators_container(address, boot_id, may_be):
    record = a_record(machine=a_machine(private_address=address), boot_id=boot_id)
    assert replicas.may_be_container_on(HOST, record) is may_be
