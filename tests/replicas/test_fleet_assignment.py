"""Which replica holds which fleet, and how a replica knows the machine that it runs on."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.engine.dependencies import OwnHost
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Need, Remedy
from fleetwatch.model.replicas import HostIdentity, Membership, Replica, ReplicaOffer
from fleetwatch.policy import guards
from fleetwatch.policy.replicas import (
    fleets_to_hold,
    less_loaded_replica,
    replica_to_take_over,
    runs_on,
)
from fleetwatch.policy.situation import Situation
from tests.support.fake_world import fleet

FLEETS = [f"fleet{number}" for number in range(12)]
MACHINE = Machine("id", "a", "ec2", "id", Power.RUNNING, can=frozenset(Action))
SILENT = (Finding("ssh.unreachable", Verdict.UNKNOWN, ""),)
BAD = (Finding("xid.79", Verdict.MOVE, ""),)


def replica(name, fleets=FLEETS, **flags):
    return Replica(
        name, ReplicaOffer(name, frozenset(fleets), HostIdentity(f"boot of {name}")), **flags
    )


def settle(replicas, holders):
    """Each round, all act at once on the same view. Returns how many rounds changed a holder."""
    for moves in range(100):
        memberships, before = (
            [Membership(member.id, replicas, dict(holders)) for member in replicas],
            dict(holders),
        )
        for membership in memberships:
            ours = fleets_to_hold(membership)
            holders |= dict.fromkeys(ours - before.keys(), membership.me)
            for name in sorted(ours) if ours <= before.keys() else ():
                if taker := less_loaded_replica(membership, name, []):
                    holders[name] = taker.id
                    break
        if holders == before:
            return moves
    pytest.fail("the fleets never come to rest")


@given(st.lists(st.sets(st.sampled_from(FLEETS)), min_size=1, max_size=6))
def test_fleets_come_to_rest_however_the_configs_differ(offers):
    holders = {}
    for joined in range(1, len(offers) + 1):
        replicas = tuple(replica(str(n), fleets) for n, fleets in enumerate(offers[:joined]))
        settle(replicas, holders)
        assert holders.keys() == set().union(*offers[:joined])
        assert all(name in offers[int(holder)] for name, holder in holders.items())


def test_a_newcomer_gets_its_share_and_nothing_else_moves():
    holders = {}
    settle((replica("a"), replica("b")), holders)
    before = dict(holders)
    assert settle((replica("a"), replica("b"), replica("c", is_settled=False)), holders) == 0
    settle((replica("a"), replica("b"), replica("c")), holders)
    assert Counter(holders.values()) == {"a": 4, "b": 4, "c": 4}
    assert {holders[name] for name in FLEETS if holders[name] != before[name]} == {"c"}


def test_a_replica_that_has_gone_quiet_is_given_nothing():
    membership = Membership("b", (replica("a", is_prompt=False), replica("b")), {})
    assert fleets_to_hold(membership) == set(FLEETS)


def test_a_fleet_is_not_handed_to_a_replica_that_would_hand_it_back():
    membership = Membership("a", (replica("a"), replica("b")), dict.fromkeys(FLEETS, "a"))
    theirs = MachineRecord("fleet0", MACHINE, boot_id="boot of b", findings=())
    assert replica_to_take_over(membership, "fleet0", [theirs]).id == "b"
    assert replica_to_take_over(membership, "fleet0", [replace(theirs, findings=BAD)]) is None
    assert (
        replica_to_take_over(membership, "fleet0", [replace(theirs, undone_stop="by ann")]) is None
    )
    assert less_loaded_replica(membership, "fleet0", [theirs]) is None


@pytest.mark.parametrize(
    ("boot_id", "findings", "address", "is_ours"),
    [
        ("ours", (), "127.0.0.9", True),
        ("theirs", (), "192.0.2.7", False),  # the same address, in another network
        ("our last", SILENT, "192.0.2.7", True),
        (None, SILENT, "me@CTL:2222", True),
        (None, SILENT, "127.0.0.9", False),
        (None, None, None, False),
    ],
)
def test_a_machine_is_known_by_its_boot_and_else_by_its_address(
    boot_id, findings, address, is_ours
):
    machine = replace(MACHINE, private_address=address)
    record = MachineRecord("f", machine, boot_id=boot_id, findings=findings)
    assert runs_on(HostIdentity("ours", ("192.0.2.7", "ctl")), record) is is_ours


@pytest.mark.parametrize(("booted_at", "is_ours"), [(500, True), (1500, False)])
def test_with_no_probe_only_a_boot_before_ours_can_be_our_last(booted_at, is_ours):
    host, machine = (
        HostIdentity("ours", ("192.0.2.7",), 1000),
        replace(MACHINE, private_address="192.0.2.7"),
    )
    record = MachineRecord("f", machine, boot_id="another", booted_at=booted_at, findings=())
    for unprobed in ({"order": Order(OrderKind.DOWN, "ann", 0)}, {"findings": SILENT}):
        assert runs_on(host, replace(record, **unprobed)) is is_ours


@pytest.mark.parametrize("remedy", sorted(set(Remedy) - {Remedy.START, Remedy.RESUME}))
def test_no_remedy_takes_our_own_machine_away(remedy):
    record, need = MachineRecord("f", MACHINE, findings=BAD), Need(remedy, "xid.79", "")
    alone = Situation(fleet(), 0, is_own_machine=True)
    assert guards.check_before_repair(record, need, alone).code == "own_machine"
    assert (
        guards.check_before_repair(record, need, replace(alone, next_replica="b")).code
        == "handover"
    )


@pytest.mark.parametrize(
    ("cloud", "address", "are_ours"),
    [("ec2", "127.0.0.9", False), ("ec2", "192.0.2.7", True), ("static", "127.0.0.9", True)],
)
def test_an_emulators_guests_are_not_all_our_own_machine(cloud, address, are_ours):
    own_host, machine = (
        OwnHost(HostIdentity("ours")),
        replace(MACHINE, cloud=cloud, private_address=address),
    )
    first, second = (MachineRecord("f", replace(machine, id=key), boot_id="ours") for key in "ab")
    assert own_host.is_on(first)
    assert own_host.is_on(second) is own_host.is_on(first) is are_ours
