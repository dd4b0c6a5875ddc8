from fleetwatch.clouds.static import StaticFleet
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.orders import Hold
from fleetwatch.policy.situation import Restrictions, Situation
from tests.policy.builders import a_fleet, cases

NOW = 100
TILES = a_fleet()
MACHINE = Machine("id", "vm0", "azure", "/subscriptions/s/vm0", Power.RUNNING, scope="rg")
ON_FLEET, ON_MACHINE = Hold("tiles", None, "ann"), Hold("tiles", "id", "bob")
UNDER_OLD_FLEET = Hold("old", "id", "cy")


def situation(machine, holds=(), fleets=()):
    return Situation(TILES, NOW, machine=machine, restrictions=Restrictions(TILES, fleets, holds))


@cases(
    "holds, expected",
    {
        "none": ([], None),
        "the fleet's": ([ON_FLEET], ON_FLEET),
        "its own before the fleet's": ([ON_FLEET, ON_MACHINE], ON_MACHINE),
        "in whichever order they came": ([ON_MACHINE, ON_FLEET], ON_MACHINE),
        "its own follows it from another fleet": ([UNDER_OLD_FLEET], UNDER_OLD_FLEET),
        "the fleet's, once its own has run out": (
            [ON_FLEET, Hold("tiles", "id", "bob", until=NOW)],
            ON_FLEET,
        ),
        "not one that has run out": ([Hold("tiles", None, "ann", until=NOW)], None),
        "not another fleet's or machine's": (
            [Hold("other", None, "ann"), Hold("tiles", "other-id", "bob")],
            None,
        ),
    },
)
def test_which_hold_is_on_a_machine(holds, expected):
    assert situation(MACHINE, holds).hold == expected


def test_only_the_fleets_own_hold_is_on_the_fleet():
    assert situation(None, [ON_MACHINE]).hold is None
    assert situation(None, [ON_MACHINE, ON_FLEET]).hold == ON_FLEET


def test_a_fleet_overlaps_if_it_selects_the_machine_too():
    fleets = [
        TILES,
        a_fleet(name="twin"),
        a_fleet(name="narrow", names=["db*"]),
        StaticFleet(name="elsewhere", cloud="static", hosts=("vm0",)),
    ]
    assert situation(MACHINE, fleets=fleets).overlapping_fleets == ("twin",)
    assert situation(None, fleets=fleets).overlapping_fleets == ()
