"""The report's figures, against nights whose true values are known."""

import csv
import io
from asyncio import sleep
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.events import Event
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.reports.timeline import DowntimeKind
from fleetwatch.reports.usage import export, gather_usage, text
from fleetwatch.reports.usage.page import usage_html
from tests.support.fake_world import BAD, BROKEN, EPOCH, HOUR, MINUTE, fleet, in_fake_world, now

A_LOOK = 32 / HOUR


async def gathered(world, since=EPOCH, until=None, **keys):
    return await gather_usage(
        [fleet(**keys)], world.store, world.clock(), since, until or now(), "EUR"
    )


async def reported(world, *range_, **keys):
    document = export.usage_json(await gathered(world, *range_, **keys))
    return document | {row["name"]: row for row in document["machines"] + document["fleets"]}


def failures(number):
    return Symptom("job.out_of_memory", "a job ran out of memory", {"count": number})


@pytest.mark.slow
@in_fake_world
async def test_a_night_in_observe_mode_costs_what_it_should(world):
    world.add(10)
    async with world.running_engine(mode="observe"):
        await sleep(2 * HOUR)
        world.vms["vm0"].gpu = BAD
        world.evict("vm1")
        await sleep(HOUR)
        world.switch_off("vm2")
        world.vms["vm3"].set(power=Power.HALTED)
        await sleep(HOUR)
        world.switch_on("vm1")
        await sleep(HOUR)
        report = await reported(world, hourly_price=2.0)
        unpriced = await reported(world)
    tiles = report["tiles"]
    hours = {"faulty": 3, "evicted": 2, "off": 2, "down": 2, "broken": 5, "unwatched": 0}
    assert {state: tiles[f"{state}_hours"] for state in hours} == pytest.approx(
        hours, abs=2 * A_LOOK
    )
    assert tiles["availability"] == pytest.approx(41 / 48, abs=0.001)
    assert tiles["broken_cost_estimate"] == pytest.approx(10, abs=0.05)
    assert unpriced["total"]["broken_cost_estimate"] is None
    assert [tiles[key] for key in ("evictions", "faults", "stops", "repairs")] == [1, 1, 1, 0]
    assert tiles["evictions_unconfirmed"] == 0
    assert tiles["hours_are_estimates"] is False
    assert report["vm2"]["availability"] == 1
    assert tiles["eviction_recover_median_s"] == pytest.approx(2 * HOUR, abs=MINUTE)
    assert [(card["machine"], card["card"]) for card in report["bad_cards"]] == [
        ("vm0", "GPU-vm0-1")
    ]


@in_fake_world
async def test_delays_and_repairs(world):
    world.add(10)
    world.vms["vm0"].next_gpus = [BAD]
    async with world.running_engine():
        await sleep(HOUR + 7)
        broke, world.vms["vm0"].gpu = now(), BAD
        world.evict("vm1")
        await sleep(HOUR)
        usage = await gathered(world)
    tiles = export.usage_json(usage)["fleets"][0]
    fault, eviction = (
        usage.figures.of(kind)[0] for kind in (DowntimeKind.FAULT, DowntimeKind.EVICTION)
    )
    assert fault.noticed - broke <= tiles["fault_detect_worst_s"] <= MINUTE
    assert tiles["eviction_detect_worst_s"] == pytest.approx(eviction.noticed - broke, abs=0.1)
    assert [tiles[f"{kind}_detect_is_upper_bound"] for kind in ("fault", "eviction")] == [1, 0]
    assert [tiles[key] for key in ("faults", "repairs_failed", "repairs_succeeded")] == [1, 1, 1]
    assert tiles["bad_cards"] == 2
    a_move = world.stop_takes + world.start_takes + world.boot_takes
    assert 2 * a_move <= tiles["fault_recover_median_s"] <= 2 * a_move + 45
    assert 0 < tiles["broken_hours"] < tiles["repairing_hours"]  # it was off for some of that


@in_fake_world
async def test_each_eviction_counts_once_however_it_shows(world):
    world.add(20)
    world.vms["vm1"].set(can=frozenset())  # an eviction deletes only what cannot be stopped
    async with world.running_engine():
        await sleep(HOUR + 7)
        world.evict("vm0")
        world.delete("vm1", CloudEventKind.EVICTED, Actor.PLATFORM)
        world.add_cloud_event(world.vms["vm2"], CloudEventKind.EVICTED, Actor.PLATFORM)
        world.reboot("vm2", new_host=True)
        world.reboot("vm3")
        world.delete("vm4")
        await sleep(MINUTE)
        early = await reported(world)
        await sleep(HOUR)
        late = await reported(world)
    assert (early["total"]["evictions"], early["total"]["evictions_unconfirmed"]) == (1, 1)
    assert [late[f"vm{n}"]["evictions"] for n in range(5)] == [1, 1, 1, 0, 0]
    assert [late["total"][key] for key in ("evictions_unconfirmed", "reboots", "stops")] == [
        0,
        1,
        0,
    ]


@in_fake_world
async def test_a_refused_repair_leaves_the_machine_faulty(world):
    world.add(gpu=BROKEN)
    world.failures["stop"] = [CloudFailure(ErrorKind.DENIED, "Denied", "no")] * 99
    async with world.running_engine():
        await sleep(HOUR)
        total = (await reported(world))["total"]
    assert total["faulty_hours"] == pytest.approx(1, abs=A_LOOK)
    assert (total["repairs"], total["repairs_refused"]) == (1, 1)
    assert total["fault_detect_median_s"] is None  # it was never seen well
    assert total["availability"] == 0


@in_fake_world
async def test_failed_jobs_keep_counting_and_the_log_stays_quiet(world):
    vm = world.add(2)
    for _ in range(2):  # the count outlives a process
        async with world.running_engine():
            for _ in range(100):
                vm.log.append(failures(3))
                await sleep(MINUTE)
    assert len(world.events) == 1
    whole, part = (
        await reported(world),
        await reported(world, EPOCH + 30 * MINUTE, EPOCH + 80 * MINUTE),
    )
    assert [whole[name]["failed_jobs_estimate"] for name in ("vm0", "vm1")] == [0, 600]
    assert part["total"]["failed_jobs_estimate"] == pytest.approx(150, abs=4)


@in_fake_world
async def test_sweeps_give_estimates_and_an_absence_gives_nothing(world):
    world.add(gpu=BROKEN)
    world.add(3)
    for hour in range(4):
        await sleep(EPOCH + hour * HOUR - now())
        await world.sweep(mode="observe")
        world.switch_off("vm1", StopCause.EVICTED) if hour == 0 else None
    await sleep(EPOCH + 12 * HOUR - now())
    usage = await gathered(world)
    total = export.usage_json(usage)["total"]
    assert total["hours_are_estimates"]
    assert [total["broken_hours"], total["unwatched_hours"]] == pytest.approx([3, 36], abs=0.01)
    assert total["evicted_hours"] == pytest.approx(3, abs=0.01)
    assert "~3.0 h spent on broken machines. 75% of the time was not watched" in text.headline(
        usage
    )


@in_fake_world
async def test_generations_are_counted_by_cause(world):
    lease = await world.store.acquire("tiles", "me")
    causes = ("lost", "lost", "failed", "done")
    events = [Event("job.ended", "tiles", job="llm", code=cause) for cause in causes]
    await world.store.commit(lease, world.clock(), events=[*events, Event("task.failed", "tiles")])
    await sleep(1)
    tiles = (await reported(world))["tiles"]
    counted = ("generations_lost", "generations_failed", "failed_tasks", "availability")
    assert [tiles[key] for key in counted] == [2, 1, 1, None]


class Markup(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, text):
        self.text += text


@in_fake_world
async def test_hostile_text_stays_text(world):
    name = '=1"><img src=x onerror=y>'
    vm = world.add(gpu=replace(BAD, uuid="</td><script>z</script>"))
    vm.set(name=name)
    vm.log.append(Symptom("xid.79", "</title></svg><iframe>"))
    world.vms = {name: vm}
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
        usage = await gathered(world, hourly_price=1.0)
    markup = Markup(usage_html(replace(usage, currency="<b>")))
    assert not markup.names & {"img", "src", "href", "onerror", "script", "iframe", "b"}
    assert name in markup.text
    whole, machine = csv.DictReader(io.StringIO(export.usage_csv(usage)))
    assert (whole["row"], machine["name"]) == ("fleet", f"'{name}")
    assert float(machine["broken_cost_estimate"]) == pytest.approx(1, abs=0.01)


@in_fake_world
async def test_what_was_off_before_it_was_watched_is_no_downtime(world):
    world.add(power=Power.HALTED)
    world.add()
    world.evict("vm1")
    await sleep(9 * HOUR)
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
        total = (await reported(world, hourly_price=3.0))["total"]
    assert [total[key] for key in ("evictions", "stops", "broken_hours")] == [0, 0, 0]
    billed = [total[key] for key in ("evicted_hours", "halted_hours", "halted_cost_estimate")]
    assert billed == pytest.approx([1, 1, 3], abs=0.01)


@in_fake_world
async def test_a_young_watch_and_a_deleted_machine_are_owned_up_to(world):
    world.add(3, can=frozenset())
    async with world.running_engine(mode="observe"):
        await sleep(20)
        world.vms["vm0"].gpu = BAD
        await sleep(HOUR)
        world.delete("vm1", CloudEventKind.EVICTED, Actor.PLATFORM)
        await sleep(HOUR)
        usage = await gathered(world, EPOCH - 24 * HOUR)
        worn = (await reported(world))["vm0"]
    assert worn["starting_hours"] == 0  # it had been found well, though only just adopted
    assert f"No machine is on record before {text.when(EPOCH)}." in text.headline(usage)
    assert dict(text.fleet_facts(usage.fleets[0], "EUR"))["Evictions"].endswith(
        "1 ended in deletion"
    )
    assert "empty place is not counted as downtime" in " ".join(text.notes(usage))


@in_fake_world
async def test_nothing_is_claimed_of_a_stopped_daemon_or_of_logs_that_are_not_read(world):
    world.add()
    await world.sweep()
    await sleep(2 * MINUTE)
    async with world.running_engine():
        await sleep(10 * MINUTE)
    await sleep(10 * MINUTE)
    assert (await reported(world))["vm0"]["unwatched_hours"] == pytest.approx(0.2, abs=A_LOOK)
    for logs in ([], ["/var/log/job.log"]):
        said = usage_html(await gathered(world, **{"logs": logs} if logs else {}))
        assert ("counted from logs" in said) == (bool(logs))
        assert ("No failed jobs are counted" in said) == (not logs)


@in_fake_world
async def test_a_daemon_that_ran_briefly_is_not_taken_for_a_sweep(world):
    vm = world.add()
    async with world.running_engine(mode="observe"):
        await sleep(61)
    vm.gpu = BAD
    await sleep(45)
    assert (await reported(world))["vm0"]["unwatched_hours"] * HOUR == pytest.approx(46, abs=1)
    await sleep(45)
    async with world.running_engine(mode="observe"):
        await sleep(60)
        usage = await gathered(world)
    spent = usage.figures.seconds
    assert [spent["up"], spent["unwatched"], spent["faulty"]] == pytest.approx([60, 91, 60], abs=2)
    assert "sweep" not in text.usage_text(usage, in_full=False)


@in_fake_world
async def test_what_is_off_or_not_counted_is_not_called_fine(world):
    world.add(power=Power.STOPPED, spot=False)
    world.add()
    world.add(gpu=BAD)
    async with world.running_engine(mode="observe"):
        await sleep(5 * MINUTE)
        [tiles] = (await gathered(world)).fleets
    [faulty], rest = text.worst_machines(tiles, 10)
    assert "1 switched off for some or all of the time, 1 up whenever watched" in rest
    assert text.cells(faulty, tiles)[text.HEADINGS.index("Failed jobs") - 1] == "-"
    facts = dict(text.fleet_facts(tiles, "EUR"))
    assert facts["Machine time"].endswith(" min watched, added up over 3 machines")
