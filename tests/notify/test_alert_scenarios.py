"""Which alerts the real engine sends, and when, through hours of virtual time."""

import json
import re
from asyncio import sleep
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.config.notify import NotifySettings
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.notifications import NotificationDispatcher
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.notifications import ALERT_RULES, MAILBOXES, AlertKind
from fleetwatch.notify.channels import Channel, Undelivered
from fleetwatch.notify.messages import webhook_body
from tests.engine.fakes import FakeEc2
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, GOOD, HOUR, MINUTE, fleet, in_fake_world, in_world, now

DENIED = CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no rights")


@dataclass(frozen=True)
class FakeChannel(Channel):
    """Keeps what it is sent. A real socket cannot run on a virtual clock."""

    got: list = field(default_factory=list)
    tries: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    async def send(self, message, seconds=None):
        self.tries.append((now(), message.id))
        await sleep(1)
        if self.failures:
            return self.failures.pop(0)
        self.got.append(webhook_body(message))
        return None

    @property
    def told(self):
        return [message["counts"] for message in self.got]


def a_channel(name="channel", url="http://127.0.0.1/", **keys):
    return FakeChannel(name, NotifySettings(url=url, **keys))


@asynccontextmanager
async def watched(world, *channels, of=None, **keys):
    watch = of or fleet(**keys)
    dispatcher = NotificationDispatcher(
        channels, [watch.name], await world.store.last_seq(), is_daemon=True
    )
    parts = (
        world.store,
        lambda _: world,
        world,
        world,
        world.clock,
        Random(0),
        "me",
        world.events.extend,
    )
    async with Engine(
        [watch], Dependencies(*parts), wait_for_leases=True, dispatcher=dispatcher
    ) as engine:
        yield engine


@in_fake_world
async def test_a_repeat_offender_is_told_of_once_though_its_repairs_work(world):
    vm, channel = world.add(), a_channel()
    async with watched(world, channel):
        for _ in range(3):
            vm.log.append(Symptom("xid.79", "fell off the bus"))
            await sleep(10 * MINUTE)
    assert channel.told == [{"attention.repeat_offender": 1}]


@pytest.mark.slow
@in_fake_world
async def test_a_routine_night_wakes_nobody(world):
    world.add(7)
    async with watched(
        world, pager := a_channel(), wide := a_channel("wide", events=["machine.evicted"])
    ):
        await sleep(MINUTE)
        world.vms["vm0"].gpu = BAD
        await sleep(20 * MINUTE)
        world.capacity = False
        world.evict("vm1")
        world.switch_off("vm4")
        world.delete("vm5")
        await sleep(65 * MINUTE)
        world.capacity = True
        world.vms["vm2"].silent = True
        world.failures["list"] = [DENIED] * 8
        await sleep(8 * MINUTE)
        world.vms["vm2"].silent = False
        await sleep(25 * MINUTE)
    assert world.events_named("repair.succeeded")
    assert world.events_named("fleet.unreachable")
    assert pager.got == []
    assert "vm1" in [message["events"][0]["machine"] for message in wide.got]


def parked(world, vm):
    vm.gpu, vm.next_gpus = BAD, [BAD] * 20


def unrepairable(world, vm):
    vm.gpu = BAD
    vm.set(can=frozenset())


def owed(world, vm):
    vm.gpu, world.capacity = BAD, False


def refused(world, vm):
    vm.gpu, world.failures[Action.STOP] = BAD, [DENIED] * 999


def unready(world, vm):
    vm.gpu, world.hook_statuses[Hook.READY] = BAD, 1


def silence(world, _):
    for vm in world.vms.values():
        vm.silent = True


STATES = {  # what happens, the fleet's keys, and between which minutes it is told
    "parked": (parked, {}, 0, 15),
    "unrepairable": (unrepairable, {}, 0, 2),
    "unrepaired": (lambda _, vm: setattr(vm, "gpu", BAD), {"mode": "observe"}, 0, 2),
    "approval": (lambda _, vm: setattr(vm, "gpu", BAD), {"mode": "ask"}, 0, 2),
    "left_off": (lambda world, _: world.evict("vm0"), {"mode": "observe"}, 10, 17),
    "owed": (owed, {}, 20, 23),
    "refused": (refused, {}, 10, 13),
    "unready": (unready, {"ready": "ready"}, 10, 15),
    "unknown": (lambda _, vm: setattr(vm, "silent", True), {}, 20, 23),
    "silent": (silence, {}, 10, 13),
    "unreachable": (lambda world, _: world.failures.update(list=[DENIED] * 999), {}, 10, 12),
    "lost": (
        lambda world, _: world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM),
        {},
        0,
        10,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STATES)
@in_fake_world
async def test_what_needs_a_person_is_told_once_it_has_lasted_and_only_once(world, kind):
    happen, keys, earliest, latest = STATES[kind]
    # Only a machine that cannot be stopped is deleted by its eviction.
    world.add(4, **{"can": frozenset()} if kind == "lost" else {})
    async with watched(world, pager := a_channel(), **keys):
        await sleep(MINUTE)
        began = now()
        happen(world, world.vms["vm0"])
        await sleep(65 * MINUTE)
    async with watched(world, pager, **keys):
        await sleep(2 * MINUTE)
    assert pager.told == [{f"attention.{kind}": 1}]
    assert earliest <= (pager.tries[0][0] - began) / MINUTE <= latest


@in_fake_world
async def test_a_fleet_that_was_never_listed_is_told_of_across_restarts(world):
    world.failures["list"] = [DENIED] * 999
    pager = a_channel()
    for _ in range(5):
        async with watched(world, pager):
            await sleep(3 * MINUTE)
    assert pager.told == [{"attention.unreachable": 1}]
    assert "no rights" in pager.got[0]["text"]


@in_fake_world
async def test_an_owed_start_that_is_suspended_or_abandoned_is_told_at_once(world):
    world.add(3)
    owed(world, world.vms["vm0"])
    async with watched(world, pager := a_channel()):
        await sleep(3 * MINUTE)
        await world.hold("vm0")
        await sleep(6 * MINUTE)
    assert pager.told == [{"attention.suspended": 1}]
    world.add(scope="other")
    async with watched(world, pager, name="other", resource_group="other"):
        await sleep(2 * MINUTE)
    assert "fleet tiles is no longer in the config" in pager.got[1]["text"]


@in_job_world
async def test_a_failed_job_is_told(world):
    world.add(2)
    async with watched(world, pager := a_channel(), of=with_jobs(job(size=2, retries=0))):
        await sleep(MINUTE)
        world.exit(1)
        await sleep(HOUR)
    assert pager.told == [{"attention.job": 1}]
    assert pager.got[0]["events"][0]["job"] == "llm"


@in_world(FakeEc2)
async def test_a_vacancy_that_stays_empty_is_told(world):
    world.rent(4)
    keys = {"name": "tiles", "cloud": "ec2", "region": "us-east-1", "all": True, "replace": "x"}
    async with watched(world, pager := a_channel(), of=Ec2Fleet.model_validate(keys)):
        await sleep(MINUTE)
        world.terminate("vm0")
        await sleep(HOUR)
    assert pager.told == [{"attention.lost": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bad", "good", "told"),
    [(500, 0, {"attention.storm": 1}), (60, 150, {"attention.unrepaired": 60})],
)
@in_fake_world
async def test_many_that_fail_together_make_one_short_message(world, bad, good, told):
    world.add(bad, gpu=BAD)
    world.add(good)
    async with watched(world, pager := a_channel(patience="30s"), mode="observe", interval="1h"):
        await sleep(5 * MINUTE)
    assert pager.told == [told]
    (message,) = pager.got
    assert len(message["text"]) < 3100
    assert len(json.dumps(message)) < 40_000
    assert message["omitted"] + len(message["events"]) == sum(told.values())


@pytest.mark.slow
@in_fake_world
async def test_flapping_is_told_once_or_at_a_bounded_rate_and_its_end_only_if_asked(world):
    world.add(4)
    pager = a_channel(
        "pager", "pagerduty://a@b", events=["attention.*", "resolved.*", "*.succeeded"]
    )
    channels = (pager, a_channel("chat", events=["resolved.*"]), a_channel("all", events=["*"]))
    async with watched(world, *channels, mode="observe"):
        for minute in range(60):
            world.vms["vm0"].gpu = GOOD if minute % 4 > 1 else BAD
            world.reboot("vm0")
            await sleep(MINUTE)
        assert 4 <= len(channels[2].got) <= 3 + 4
        await sleep(HOUR)
    assert pager.told == [{"attention.unrepaired": 1}]
    assert channels[1].told == [{"resolved.unrepaired": 1}]
    counted = sum(counts.get("machine.verdict", 0) for counts in channels[2].told)
    assert counted == len(world.events_named("machine.verdict"))


@pytest.mark.slow
@in_fake_world
async def test_a_dead_channel_keeps_a_bounded_backlog_and_holds_up_nothing(world, caplog):
    world.add(4)
    dead, alive = a_channel("dead", events=["*"]), a_channel()
    dead.failures.extend([Undelivered("429", retry_after=900), *[Undelivered("500")] * 999])
    async with watched(world, dead, alive, interval="2m") as engine:
        for number in range(30):
            await sleep(5 * MINUTE)
            world.evict(f"vm{number % 4}")
        await sleep(10 * MINUTE)
        assert all(vm.power is Power.RUNNING for vm in world.vms.values())
        (problem,) = engine.problems()
        assert "notifications to dead keep failing" in problem.message
        assert alive.told == [{"attention.channel": 1}]
        assert len((await world.store.documents("tiles", MAILBOXES))["dead"].waiting.events) == 50
        assert len({message_id for _, message_id in dead.tries}) == 1
        assert dead.tries[1][0] - dead.tries[0][0] >= 900
        assert 20 < len(dead.tries) < 45
        dead.failures.clear()
        await sleep(10 * MINUTE)
        assert engine.problems() == []
    assert len(dead.got) == 2
    assert sum(sum(counts.values()) for counts in dead.told) == len(world.events)
    assert [record.levelname for record in caplog.records] == ["WARNING", "ERROR", "WARNING"]


@in_fake_world
async def test_a_new_channel_starts_from_now_and_keeps_to_its_fleets(world):
    world.add(4)
    channels = [
        a_channel(events=["machine.evicted"]),
        a_channel("other", events=["*"], fleets=["other"]),
    ]
    for name, configured in (("vm0", channels), ("vm1", []), ("vm2", channels)):
        async with watched(world, *configured):
            await sleep(MINUTE)
            world.evict(name)
            await sleep(30 * MINUTE)
    assert [[event["machine"] for event in message["events"]] for message in channels[0].got] == [
        ["vm0"],
        ["vm2"],
    ]
    assert channels[1].got == []


def test_the_page_gives_every_kind_with_its_wait():
    page = (Path(__file__).parents[2] / "docs/notifications.md").read_text()
    listed = re.findall(r"^\| `attention\.(\w+)` \| (\d+)", page, re.M)
    patience = a_channel().settings.patience / MINUTE
    assert listed == [(kind, f"{ALERT_RULES[kind].wait * patience:.0f}") for kind in AlertKind]
