from dataclasses import replace

import pytest

from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord, PendingReady
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Need, Remedy, Repair, RepairStep
from fleetwatch.policy.readiness import Unfit, Use, is_fit_for, why_unfit

MACHINE = Machine("id", "vm0", "azure", "ref", Power.RUNNING, private_address="10.0.0.1")
WELL = MachineRecord("tiles", MACHINE, boot_id="boot", findings=())


def showing(*codes, verdict=Verdict.WARN):
    return replace(WELL, findings=tuple(Finding(code, verdict, f"saw {code}") for code in codes))


def described(**fields):
    return replace(WELL, machine=replace(MACHINE, **fields))


def under(remedy, record=WELL):
    repair = Repair(Need(remedy, "code", "a reason"), 0, "boot", (), RepairStep.START, 0)
    return replace(record, repair=repair)


UNFIT_FOR_ANY_USE = {
    "departed": (replace(WELL, departed=True), "gone"),
    "off": (described(power=Power.STOPPED), "not_running"),
    "off, to be started": (under(Remedy.START, described(power=Power.STOPPED)), "not_running"),
    "off, in a move": (under(Remedy.MOVE, described(power=Power.STOPPED)), "repairing"),
    "just started": (under(Remedy.START), "repairing"),
    "not probed": (replace(WELL, findings=None), "unjudged"),
    "unknown": (showing("probe.timeout", verdict=Verdict.UNKNOWN), "unjudged"),
    "faulty": (showing("xid.79", verdict=Verdict.MOVE), "faulty"),
    "notice from the guest": (showing("notice.eviction"), "evicting"),
    "notice from the cloud": (showing("cloud.eviction"), "evicting"),
    "under an order": (replace(WELL, order=Order(OrderKind.REBOOT, "ann", 1)), "repairing"),
    "owed its ready hook": (replace(WELL, unready=PendingReady()), "not_ready"),
    "running, though down by order": (replace(WELL, down=True), "repairing"),
    "to be stopped again": (replace(WELL, undone_stop="stopped by ann"), "repairing"),
    "no SSH, made a warning": (showing("ssh.unreachable"), "unjudged"),
    "no login, made healthy": (showing("ssh.login_refused", verdict=Verdict.HEALTHY), "unjudged"),
}


@pytest.mark.parametrize("use", Use)
@pytest.mark.parametrize("case", UNFIT_FOR_ANY_USE)
def test_what_makes_a_machine_unfit_for_any_use(case, use):
    record, code = UNFIT_FOR_ANY_USE[case]
    assert why_unfit(record, use).code == code


@pytest.mark.parametrize("use", Use)
@pytest.mark.parametrize("record", [WELL, showing("card.known")], ids=["healthy", "warn"])
def test_a_healthy_machine_is_fit_and_so_is_one_with_a_warning(record, use):
    assert is_fit_for(record, use)


@pytest.mark.parametrize(
    ("record", "code", "uses"),
    [
        (showing("work.fails_fast"), Unfit.FAILS_FAST, [Use.QUEUE]),
        (described(is_windows=True), Unfit.WINDOWS, [Use.HOST_FILE, Use.JOB]),
        (described(private_address=None), Unfit.NO_ADDRESS, [Use.HOST_FILE, Use.JOB]),
        (replace(WELL, boot_id=None), Unfit.NO_BOOT_ID, [Use.JOB]),
    ],
    ids=[
        "only a queue goes by its own counts",
        "Windows cannot be reached for work",
        "a host file and a job need an address",
        "only a job is tied to a boot",
    ],
)
def test_what_makes_a_machine_unfit_for_some_uses(record, code, uses):
    codes = {use: objection.code for use in Use if (objection := why_unfit(record, use))}
    assert codes == dict.fromkeys(uses, code)


def test_an_overlooked_objection_does_not_hide_the_next():
    record = showing("work.fails_fast", "ssh.login_refused")
    assert why_unfit(record, Use.JOB).reason == "saw ssh.login_refused"
