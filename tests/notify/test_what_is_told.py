"""The real engine and office, through hours of virtual time."""

import json
import re
from asyncio import sleep
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.config.notify import Notify
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.mail.office import Office
from fleetwatch.engine.world import World
from fleetwatch.model.attention import TERMS, Kind
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.mailbox import MAILBOXES
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor, Happening
from fleetwatch.notify.channels import Channel
from fleetwatch.notify.http import Undelivered
from fleetwatch.notify.message import body
from tests.engine.test_vacancies import Market
from tests.jobs.hive import in_a_hive, job, with_jobs
from tests.support.virtual import BAD, GOOD, HOUR, MINUTE, fleet, now, virtual, virtual_in

DENIED = Failure(Trouble.DENIED, "AuthorizationFailed", "no rights")


@dataclass(frozen=True)
class Phone(Channel):
    """The far end, which sockets cannot be on a virtual clock."""

    got: list = field(default_factory=list)
    tries: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    async def send(self, message, seconds=None):
        self.tries.append((now(), message.id))
        await sleep(1)
        if self.failures:
            return self.failures.pop(0)
        return self.got.append(body(message))

    @property
    def told(self):
        return [each["counts"] for each in self.got]


def phone(name="phone", url="http://127.0.0.1/", **keys):
    return Phone(name, Notify(url=url, **keys))


@asynccontextmanager
async def watched(sky, *phones, of=None, **keys):
    watch = of or fleet(**keys)
    office = Office(phones, [watch.name], await sky.store.last_seq(), stays=True)
    parts = (sky.store, lambda _: sky, sky, sky, sky.clock, Random(0), "me", sky.events.extend)
    async with Engine([watch], World(*parts), wait_for_leases=True, office=office) as engine:
        yield engine


@pytest.mark.slow
@virtual
async def test_a_routine_night_wakes_nobody(sky):
    sky.add(7)
    async with watched(sky, pager := phone(), wide := phone("wide", events=["machine.evicted"])):
        await sleep(MINUTE)
        sky.vms["vm0"].gpu = BAD
        await sleep(20 * MINUTE)
        sky.capacity = False
        sky.evict("vm1")
        sky.switch_off("vm4")
        sky.delete("vm5")
        await sleep(65 * MINUTE)
        sky.capacity = True
        sky.vms["vm2"].silent = True
        sky.troubles["list"] = [DENIED] * 8
        await sleep(8 * MINUTE)
        sky.vms["vm2"].silent = False
        await sleep(25 * MINUTE)
    assert sky.named("repair.succeeded")
    assert sky.named("fleet.unreachable")
    assert pager.got == []
    assert "vm1" in [each["events"][0]["machine"] for each in wide.got]


def parked(sky, vm):
    vm.gpu, vm.next_gpus = BAD, [BAD] * 20


def unrepairable(sky, vm):
    vm.gpu = BAD
    vm.set(can=frozenset())


def owed(sky, vm):
    vm.gpu, sky.capacity = BAD, False


def refused(sky, vm):
    vm.gpu, sky.troubles[Action.STOP] = BAD, [DENIED] * 999


def unready(sky, vm):
    vm.gpu, sky.hook_statuses[Hook.READY] = BAD, 1


def silence(sky, _):
    for vm in sky.vms.values():
        vm.silent = True


TROUBLES = {  # what happens, the fleet's keys, and between which minutes it is told
    "parked": (parked, {}, 0, 15),
    "unrepairable": (unrepairable, {}, 0, 2),
    "unrepaired": (lambda _, vm: setattr(vm, "gpu", BAD), {"mode": "observe"}, 0, 2),
    "left_off": (lambda sky, _: sky.evict("vm0"), {"mode": "observe"}, 10, 17),
    "owed": (owed, {}, 20, 23),
    "refused": (refused, {}, 10, 13),
    "unready": (unready, {"ready": "ready"}, 10, 15),
    "unknown": (lambda _, vm: setattr(vm, "silent", True), {}, 20, 23),
    "silent": (silence, {}, 10, 13),
    "unreachable": (lambda sky, _: sky.troubles.update(list=[DENIED] * 999), {}, 10, 12),
    "lost": (lambda sky, _: sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM), {}, 0, 10),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TROUBLES)
@virtual
async def test_what_needs_a_person_is_told_once_it_has_lasted_and_only_once(sky, kind):
    happen, keys, earliest, latest = TROUBLES[kind]
    # Only a machine that cannot be stopped is deleted by its eviction.
    sky.add(4, **{"can": frozenset()} if kind == "lost" else {})
    async with watched(sky, pager := phone(), **keys):
        await sleep(MINUTE)
        began = now()
        happen(sky, sky.vms["vm0"])
        await sleep(65 * MINUTE)
    async with watched(sky, pager, **keys):
        await sleep(2 * MINUTE)
    assert pager.told == [{f"attention.{kind}": 1}]
    assert earliest <= (pager.tries[0][0] - began) / MINUTE <= latest


@virtual
async def test_a_fleet_that_was_never_listed_is_told_of_across_restarts(sky):
    sky.troubles["list"] = [DENIED] * 999
    pager = phone()
    for _ in range(5):
        async with watched(sky, pager):
            await sleep(3 * MINUTE)
    assert pager.told == [{"attention.unreachable": 1}]
    assert "no rights" in pager.got[0]["text"]


@virtual
async def test_a_debt_that_is_suspended_or_abandoned_is_told_at_once(sky):
    sky.add(3)
    owed(sky, sky.vms["vm0"])
    async with watched(sky, pager := phone()):
        await sleep(3 * MINUTE)
        await sky.hold("vm0")
        await sleep(6 * MINUTE)
    assert pager.told == [{"attention.suspended": 1}]
    sky.add(scope="other")
    async with watched(sky, pager, name="other", resource_group="other"):
        await sleep(2 * MINUTE)
    assert "fleet tiles is no longer in the config" in pager.got[1]["text"]


@in_a_hive
async def test_a_failed_job_is_told(hive):
    hive.add(2)
    async with watched(hive, pager := phone(), of=with_jobs(job(size=2, retries=0))):
        await sleep(MINUTE)
        hive.exit(1)
        await sleep(HOUR)
    assert pager.told == [{"attention.job": 1}]
    assert pager.got[0]["events"][0]["job"] == "llm"


@virtual_in(Market)
async def test_a_vacancy_that_stays_empty_is_told(market):
    market.rent(4)
    keys = {"name": "tiles", "cloud": "ec2", "region": "us-east-1", "all": True, "replace": "x"}
    async with watched(market, pager := phone(), of=Ec2Fleet.model_validate(keys)):
        await sleep(MINUTE)
        market.terminate("vm0")
        await sleep(HOUR)
    assert pager.told == [{"attention.lost": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "good", "told"),
    [(500, 0, {"attention.storm": 1}), (60, 150, {"attention.unrepaired": 60})],
)
@virtual
async def test_a_crowd_that_fails_together_makes_one_short_message(sky, bad, good, told):
    sky.add(bad, gpu=BAD)
    sky.add(good)
    async with watched(sky, pager := phone(patience="30s"), mode="observe", interval="1h"):
        await sleep(5 * MINUTE)
    assert pager.told == [told]
    (message,) = pager.got
    assert len(message["text"]) < 3100
    assert len(json.dumps(message)) < 40_000
    assert message["omitted"] + len(message["events"]) == sum(told.values())


@pytest.mark.slow
@virtual
async def test_flapping_is_told_once_or_at_a_bounded_rate_and_its_end_only_if_asked(sky):
    sky.add(4)
    pager = phone("pager", "pagerduty://a@b", events=["attention.*", "resolved.*", "*.succeeded"])
    phones = (pager, phone("chat", events=["resolved.*"]), phone("all", events=["*"]))
    async with watched(sky, *phones, mode="observe"):
        for minute in range(60):
            sky.vms["vm0"].gpu = GOOD if minute % 4 > 1 else BAD
            sky.reboot("vm0")
            await sleep(MINUTE)
        assert 4 <= len(phones[2].got) <= 3 + 4
        await sleep(HOUR)
    assert pager.told == [{"attention.unrepaired": 1}]
    assert phones[1].told == [{"resolved.unrepaired": 1}]
    counted = sum(each.get("machine.verdict", 0) for each in phones[2].told)
    assert counted == len(sky.named("machine.verdict"))


@pytest.mark.slow
@virtual
async def test_a_dead_channel_keeps_a_bounded_backlog_and_holds_up_nothing(sky, caplog):
    sky.add(4)
    dead, alive = phone("dead", events=["*"]), phone()
    dead.failures.extend([Undelivered("429", retry_after=900), *[Undelivered("500")] * 999])
    async with watched(sky, dead, alive, interval="2m") as engine:
        for number in range(30):
            await sleep(5 * MINUTE)
            sky.evict(f"vm{number % 4}")
        await sleep(10 * MINUTE)
        assert all(vm.power is Power.RUNNING for vm in sky.vms.values())
        (problem,) = engine.problems()
        assert "notifications to dead keep failing" in problem.message
        assert alive.told == [{"attention.channel": 1}]
        assert len((await sky.store.papers("tiles", MAILBOXES))["dead"].waiting.events) == 50
        assert len({message_id for _, message_id in dead.tries}) == 1
        assert dead.tries[1][0] - dead.tries[0][0] >= 900
        assert 20 < len(dead.tries) < 45
        dead.failures.clear()
        await sleep(10 * MINUTE)
        assert engine.problems() == []
    assert len(dead.got) == 2
    assert sum(sum(each.values()) for each in dead.told) == len(sky.events)
    assert [each.levelname for each in caplog.records] == ["WARNING", "ERROR", "WARNING"]


@virtual
async def test_a_new_channel_starts_from_now_and_keeps_to_its_fleets(sky):
    sky.add(4)
    phones = [phone(events=["machine.evicted"]), phone("other", events=["*"], fleets=["other"])]
    for name, channels in (("vm0", phones), ("vm1", []), ("vm2", phones)):
        async with watched(sky, *channels):
            await sleep(MINUTE)
            sky.evict(name)
            await sleep(30 * MINUTE)
    assert [[event["machine"] for event in each["events"]] for each in phones[0].got] == [
        ["vm0"],
        ["vm2"],
    ]
    assert phones[1].got == []


def test_the_page_gives_every_kind_with_its_wait():
    page = (Path(__file__).parents[2] / "docs/notifications.md").read_text()
    listed = re.findall(r"^\| `attention\.(\w+)` \| (\d+)", page, re.M)
    patience = phone().settings.patience / MINUTE
    assert listed == [(kind, f"{TERMS[kind].wait * patience:.0f}") for kind in Kind]
