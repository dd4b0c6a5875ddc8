import pytest

from fleetwatch.clouds.static import StaticFleet
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.orders import Hold
from fleetwatch.policy.situation import Restrictions, Situation
from tests.support.fake_world import fleet

NOW = 100
TILES = fleet()
MACHINE = Machine("id", "vm0", "azure", "/subscriptions/s/vm0", Power.RUNNING, scope="rg")
ON_FLEET, ON_MACHINE = Hold("tiles", None, "ann"), Hold("tiles", "id", "bob")
UNDER_OLD_FLEET = Hold("old", "id", "cy")


def situation(machine, holds=(), fleets=()):
    return Situation(TILES, NOW, machine=machine, restrictions=Restrictions(TILES, fleets, holds))


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        ([], None),
        ([ON_FLEET], ON_FLEET),
        ([ON_FLEET, ON_MACHINE], ON_MACHINE),
        ([ON_MACHINE, ON_FLEET], ON_MACHINE),
        ([UNDER_OLD_FLEET], UNDER_OLD_FLEET),
        ([ON_FLEET, Hold("tiles", "id", "bob", until=NOW)], ON_FLEET),
        ([Hold("tiles", None, "ann", until=NOW)], None),
        ([Hold("other", None, "ann"), Hold("tiles", "other-id", "bob")], None),
    ],
)
def test_which_hold_is_on_a_machine(holds, expected):
    assert situation(MACHINE, holds).hold == expected


def test_only_the_fleets_own_hold_is_on_the_fleet():
    assert situation(None, [ON_MACHINE]).hold is None
    assert situation(None, [ON_MACHINE, ON_FLEET]).hold == ON_FLEET


def test_a_rival_is_another_fleet_that_selects_the_machine():
    fleets = [
        TILES,
        fleet(name="twin"),
        fleet(name="narrow", names=["db*"]),
        StaticFleet(name="elsewhere", cloud="static", hosts=("vm0",)),
    ]
    assert situation(MACHINE, fleets=fleets).overlapping_fleets == ("twin",)
    assert situation(None, fleets=fleets).overlapping_fleets == ()
